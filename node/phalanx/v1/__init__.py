"""Messages generated from proto/phalanx/v1/peer.proto by `make stubs`."""
