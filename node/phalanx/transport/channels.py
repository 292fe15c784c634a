"""gRPC servers and channels, with mutual TLS and the options that long-lived links need."""

import ipaddress
import re
import socket
import urllib.request
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from phalanx.errors import PhalanxError
from phalanx.protocol.wire import MAX_MESSAGE_BYTES
from phalanx.transport.identity import SERVER_NAME, Identity
from phalanx.transport.streams import Context

SERVICE = "phalanx.v1.Peer"
LOOPBACK, EVERYWHERE = "127.0.0.1", "[::]"
CHECKING = grpc.StatusCode.FAILED_PRECONDITION
"""How `phalanx check` answers a node that takes it for a node."""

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
_ANSWERS = {
    CHECKING: "it is running `phalanx check`, and not its node",
    grpc.StatusCode.NOT_FOUND: "it has not dialled there",
    grpc.StatusCode.INVALID_ARGUMENT: "the run file there does not list it",
    grpc.StatusCode.UNIMPLEMENTED: "what listens there does not offer that: it may need upgrading",
}
_PROXY_ANSWERS = {
    "401": "it wants another user name or password",
    "407": "it wants a user name and password, as in http://NAME:PASSWORD@HOST:PORT",
    "403": "it forbids this host or port, and many allow only port 443",
}


class Unreachable(Exception):
    """Why a member could not be called. It is `lasting` if the cause is a certificate, which waiting will not cure."""

    def __init__(self, reason: str, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


def listen(address: str | None, identity: Identity, inside: bool = False) -> tuple[grpc.aio.Server, int]:
    """A server, not yet started, that completes TLS with listed members alone. It answers health checks.

    With `inside` it also takes a free port on loopback, which is returned.
    """
    server = grpc.aio.server(options=_BOTH + _SERVER)
    credentials = grpc.ssl_server_credentials(
        [(identity.key, identity.listed(identity.name))],
        root_certificates=b"".join(identity.certificates.values()),
        require_client_auth=True,
    )
    try:
        if address:
            _try_binding(address)
            server.add_secure_port(address, credentials)
    except (OSError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "the address cannot be bound"
        raise PhalanxError(f"cannot listen on {address}: {cause}") from error
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server, server.add_secure_port(f"{LOOPBACK}:0", credentials) if inside else 0


def where_to_listen(advertised: str) -> str:
    """Every interface, unless the address is an IP address of this machine, or localhost.

    A name can mean something else here than elsewhere: Debian maps a machine's own to 127.0.1.1.
    An IP address that is not this machine's belongs to a router that forwards to it.
    """
    host, _, port = advertised.rpartition(":")
    try:
        if host != "localhost":
            ipaddress.ip_address(host.strip("[]"))
            _try_binding(f"{host}:0")
    except (ValueError, OSError):
        return f"{EVERYWHERE}:{port}"
    return advertised


def on_this_machine(listen: str) -> str:
    """Where a process of this machine reaches a server that listens at `listen`."""
    host, _, port = listen.rpartition(":")
    return f"{LOOPBACK}:{port}" if host in (EVERYWHERE, "0.0.0.0") else listen


async def caller(context: Context, identity: Identity) -> str:
    """The member that made a call. Anyone else's is ended."""
    [presented] = context.auth_context()["x509_pem_cert"]
    if (member := identity.member(presented)) is None:
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, "this certificate is not listed in the run file")
    return member


def _try_binding(address: str) -> None:
    """gRPC does not say why a bind failed, so ask the system first."""
    host, _, port = address.rpartition(":")
    # gRPC takes "::" to mean every interface, even on a machine with no IPv6.
    host = "0.0.0.0" if host == EVERYWHERE else host.strip("[]")
    family, kind, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(place)


def dial(address: str, member: str, identity: Identity, use_proxy: bool) -> grpc.aio.Channel:
    """A channel that trusts `member`'s certificate and no other."""
    credentials = grpc.ssl_channel_credentials(identity.listed(member), identity.key, identity.listed(identity.name))
    through = proxy(address) if use_proxy else None
    options = [("grpc.http_proxy", through) if through else ("grpc.enable_http_proxy", 0), *_BOTH, *_CLIENT]
    return grpc.aio.secure_channel(f"dns:///{address}", credentials, options)


def proxy(address: str) -> str | None:
    """The proxy that the environment names for `address`. gRPC by itself would overlook HTTPS_PROXY in capitals."""
    named = urllib.request.getproxies()
    url = named.get("grpc") or named.get("https") or named.get("http")
    if not url or urllib.request.proxy_bypass(address):
        return None
    return url if "://" in url else f"http://{url}"


async def ping(channel: grpc.aio.Channel, seconds: float | None = None) -> None:
    """Return once the other end has answered. Raises AioRpcError."""
    call: Any = channel.unary_unary(f"/{health.SERVICE_NAME}/Check")
    await call(b"", timeout=seconds)


def diagnose(error: Exception) -> tuple[str, bool]:
    """Why a call failed, and whether the cause is a certificate, which waiting will not cure."""
    if not isinstance(error, grpc.aio.AioRpcError):
        return str(error) or "no answer", False
    if known := _ANSWERS.get(error.code()):
        return known, False
    details = (error.details() or "").lower()
    if refusal := re.search(r"proxy returned response code (\d{3})", details):
        return f"the proxy answered {refusal[1]}: {_PROXY_ANSWERS.get(refusal[1], 'it could not connect')}", False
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
