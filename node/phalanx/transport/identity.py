"""Keys and certificates. A member is the exact certificate that the run file lists for it."""

import datetime
import os
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import NameOID

from phalanx.errors import PhalanxError
from phalanx.run.config import Run
from phalanx.run.roster import PeerEntry, RelayEntry
from phalanx.store import files

SERVER_NAME = "phalanx"
"""Every certificate carries this host name, so a site can move without a new one."""


def generate(name: str, folder: Path) -> tuple[Path, Path]:
    """Write NAME.key, readable by its owner alone, and NAME.crt. Never replaces either."""
    key_path, certificate_path = folder / f"{name}.key", folder / f"{name}.crt"
    files.refuse_to_replace(key_path, certificate_path)
    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    # TLS looks trusted certificates up by subject, so no two may share one.
    subject = x509.Name(
        [x509.NameAttribute(NameOID.COMMON_NAME, name), x509.NameAttribute(NameOID.SERIAL_NUMBER, f"{serial:x}")]
    )
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), serial)
        # Trust comes from being listed, so dates would only let a wrong clock break a run.
        .not_valid_before(datetime.datetime(1970, 1, 2))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    folder.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(key_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    certificate_path.write_bytes(certificate.public_bytes(Encoding.PEM))
    return key_path, certificate_path


@dataclass(frozen=True)
class Identity:
    """This node's key, and every member's certificate, as PEM."""

    name: str
    key: bytes = field(repr=False)
    certificates: dict[str, bytes] = field(repr=False)
    relays: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The certificates of the machines that only relay. They are not members, so no node lets them in."""

    def listed(self, name: str) -> bytes:
        """The certificate of a member or of a relay."""
        return self.certificates.get(name) or self.relays[name]

    def member(self, presented: bytes) -> str | None:
        """Who presented this certificate. One that a member merely signed passes TLS, and is nobody."""
        pem = x509.load_pem_x509_certificate(presented).public_bytes(Encoding.PEM)
        return next((name for name, listed in self.certificates.items() if listed == pem), None)


def load(run: Run, name: str, key_path: Path) -> Identity:
    certificates = {peer.name: certificate(peer) for peer in run.peers}
    for relay in run.relays:
        if relay.name in certificates:
            raise PhalanxError(f"{relay.name} is listed twice; a member with an address relays without [[relays]]")
        certificates[relay.name] = certificate(relay)
    owners: dict[object, str] = {}
    for member, listed in certificates.items():
        if (first := owners.setdefault(listed.subject, member)) != member:
            raise PhalanxError(f"{first} and {member} have the same certificate subject; each needs its own key")
    try:
        pem = key_path.read_bytes()
        key = load_pem_private_key(pem, password=None)
    except OSError as error:
        raise PhalanxError(
            f"cannot read the key file {key_path}: {error.strerror}; name it with --key, or run `phalanx keygen`"
        ) from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise PhalanxError(f"{key_path} is not an unencrypted PEM private key") from None
    if key.public_key() != certificates[name].public_key():
        raise PhalanxError(f"the certificate of {key_path} is not the one that the run file lists for {name}")
    texts = {member: each.public_bytes(Encoding.PEM) for member, each in certificates.items()}
    relays = {relay.name: texts.pop(relay.name) for relay in run.relays}
    return Identity(name, pem, texts, relays)


def certificate(entry: PeerEntry | RelayEntry) -> x509.Certificate:
    """The certificate that the run file lists for a machine, in place or by its path."""
    source = entry.certificate
    try:
        return x509.load_pem_x509_certificate(source.encode() if isinstance(source, str) else source.read_bytes())
    except OSError as error:
        raise PhalanxError(f"cannot read {entry.name}'s certificate {source}: {error.strerror}") from None
    except ValueError:
        # The text is not shown, since it may be a private key that was pasted by mistake.
        place = "in the run file" if isinstance(source, str) else source
        raise PhalanxError(f"{entry.name}'s certificate {place} is not a PEM certificate") from None


def find_key(run_file: Path, entry: PeerEntry | RelayEntry) -> Path:
    """Where a machine keeps its key: beside its certificate's file, or else in keys/ beside the run file."""
    if isinstance(entry.certificate, Path) and (beside := entry.certificate.with_suffix(".key")).exists():
        return beside
    return run_file.parent / "keys" / f"{entry.name}.key"
