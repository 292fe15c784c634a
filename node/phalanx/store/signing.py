"""Signatures with the keys that the sites' links use."""

from collections.abc import Mapping

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from phalanx.errors import PhalanxError
from phalanx.protocol.statements import Signed

CONTEXT = b"phalanx statement\n"
"""It comes before all that is signed, so that no signature can pass for one from a TLS handshake."""


class Keyring:
    """The members' certificates and this site's key, as PEM. Verifying needs no key."""

    def __init__(self, certificates: Mapping[str, bytes], key: bytes | None = None) -> None:
        self.certificates = dict(certificates)
        self._public = {name: x509.load_pem_x509_certificate(pem).public_key() for name, pem in certificates.items()}
        self._key = load_pem_private_key(key, password=None) if key else None
        if key and not isinstance(self._key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise PhalanxError("a site's key must be an elliptic-curve or RSA key, such as `phalanx keygen` makes")

    def sign(self, text: bytes) -> bytes:
        if isinstance(self._key, rsa.RSAPrivateKey):
            return self._key.sign(CONTEXT + text, PKCS1v15(), hashes.SHA256())
        assert isinstance(self._key, ec.EllipticCurvePrivateKey)
        return self._key.sign(CONTEXT + text, ec.ECDSA(hashes.SHA256()))

    def verify(self, site: str, signed: Signed) -> bool:
        try:
            match key := self._public.get(site):
                case ec.EllipticCurvePublicKey():
                    key.verify(signed.signature, CONTEXT + signed.text, ec.ECDSA(hashes.SHA256()))
                case rsa.RSAPublicKey():
                    key.verify(signed.signature, CONTEXT + signed.text, PKCS1v15(), hashes.SHA256())
                case _:
                    return False
        except InvalidSignature:
            return False
        return True
