"""gRPC servers and channels, with mutual TLS and the options that long-lived links need."""

import socket

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from phalanx.errors import PhalanxError
from phalanx.protocol.wire import MAX_MESSAGE_BYTES
from phalanx.transport.identity import SERVER_NAME, Identity

SERVICE = "phalanx.v1.Peer"

_BOTH: list[tuple[str, int | str]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # The protocol closes a silent link. gRPC's own pings can queue behind minutes of frames, and must not close it.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 3_600_000),
    ("grpc.http2.ping_timeout_ms", 3_600_000),
    ("grpc.http2.settings_timeout", 3_600_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Only "none": a small compressed message could stand for a large one.
    ("grpc.compression_enabled_algorithms_bitset", 1),
    ("grpc.enable_channelz", 0),
]
_SERVER: list[tuple[str, int | str]] = [
    ("grpc.so_reuseport", 0),  # Otherwise two nodes silently share one port.
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_concurrent_streams", 4),
    ("grpc.max_connection_idle_ms", 10_000),
    ("grpc.server_handshake_timeout_ms", 20_000),
]
_CLIENT: list[tuple[str, int | str]] = [
    ("grpc.ssl_target_name_override", SERVER_NAME),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel then dials at once, with no inherited backoff.
    ("grpc.enable_retries", 0),
]


def listen(address: str, identity: Identity) -> grpc.aio.Server:
    """A server, not yet started, that completes TLS with listed members alone. It answers health checks."""
    server = grpc.aio.server(options=_BOTH + _SERVER)
    credentials = grpc.ssl_server_credentials(
        [(identity.key, identity.certificates[identity.name])],
        root_certificates=b"".join(identity.certificates.values()),
        require_client_auth=True,
    )
    try:
        _try_binding(address)
        server.add_secure_port(address, credentials)
    except (OSError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "the address cannot be bound"
        raise PhalanxError(f"cannot listen on {address}: {cause}") from None
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server


def _try_binding(address: str) -> None:
    """gRPC does not say why a bind failed, so ask the system first."""
    host, _, port = address.rpartition(":")
    # gRPC takes "::" to mean every interface, even on a machine with no IPv6.
    host = "0.0.0.0" if host == "[::]" else host.strip("[]")
    family, kind, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(place)


def dial(address: str, member: str, identity: Identity, use_proxy: bool) -> grpc.aio.Channel:
    """A channel that trusts `member`'s certificate and no other."""
    credentials = grpc.ssl_channel_credentials(
        identity.certificates[member], identity.key, identity.certificates[identity.name]
    )
    options = [*_BOTH, *_CLIENT, ("grpc.enable_http_proxy", int(use_proxy))]
    return grpc.aio.secure_channel(f"dns:///{address}", credentials, options)


def diagnose(error: grpc.aio.AioRpcError) -> tuple[str, bool]:
    """Why a call failed, and whether the cause is a certificate, which waiting will not cure."""
    details = (error.details() or "").lower()
    if "certificate_verify_failed" in details:
        return "it presented a certificate other than the one that our run file lists", True
    # In TLS 1.3 the client's handshake is over before the server judges its certificate, and then just hangs up.
    hung_up = (
        "failed to connect" in details and "handshake" not in details and ("closed" in details or "reset" in details)
    )
    if error.code() is grpc.StatusCode.PERMISSION_DENIED or hung_up:
        return "it does not accept our certificate: its run file lists another", True
    if "resolv" in details or "dns" in details:
        return "the name lookup failed", False
    if "connection refused" in details:
        return "the connection was refused: nothing listens there", False
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED or "timed out" in details:
        return "no answer", False
    return f"the connection failed ({(error.details() or '')[-120:]!r})", False
