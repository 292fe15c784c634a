"""Everything between a half-step here and a replica of it there: codec, identity and gRPC links."""
