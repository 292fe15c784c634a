"""`phalanx verify`: checking a model against its receipt, with no key and no network."""

from collections.abc import Iterator
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding

from phalanx.commands.models import locate
from phalanx.run.config import Run
from phalanx.store import receipt, verdict
from phalanx.store.signing import Keyring
from phalanx.transport import identity

THROWAWAY = (
    "The run file lists no [[peers]], so the signatures were checked against the receipt's own certificates. "
    "That shows damage, but not who signed."
)


def verify(source: Path, run: Run) -> Iterator[str]:
    """Lines on what the receipt says. Raises PhalanxError before the first if it does not vouch for the model."""
    model = locate(source)
    signed = receipt.check(model, run, _keys(run))
    for site, seal in signed.seals.items():
        length = f"{seal.rounds} rounds" if seal.steps is None else f"{seal.steps} steps in {seal.rounds} rounds"
        spent = "no differential privacy" if seal.epsilon is None else f"ε = {seal.epsilon:.3g} at δ = {seal.delta}"
        yield f"{site}: signed after {length}, with {spent}"
    yield from verdict.judge(run.members, signed.seals).findings
    yield from verdict.interruptions(signed.seals) + verdict.other_settings(signed.seals, run.digest)
    if not run.peers:
        yield THROWAWAY
    yield f"Verified: {len(signed.seals)} of {len(run.members)} members signed {model}, with SHA-256 {signed.model}."


def _keys(run: Run) -> Keyring | None:
    listed = {peer.name: identity.certificate(peer) for peer in run.peers}
    return Keyring({name: each.public_bytes(Encoding.PEM) for name, each in listed.items()}) if listed else None
