"""receipt.json: who has signed a model's file, and what each said of the run. docs/stored-data.md has the format."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from phalanx.errors import PhalanxError, Violation
from phalanx.protocol.statements import Digest, Seal, Signed, canonical
from phalanx.run.config import MAX_NODES, Run, name_order
from phalanx.run.fields import Name, Section
from phalanx.store import files, verdict
from phalanx.store.signing import Keyring

RECEIPT = "receipt.json"
MAX_BYTES = 64 << 20
HEX = r"^([0-9a-f]{2})+$"


class Entry(Section):
    statement: dict[str, Any]
    signature: str = Field(pattern=HEX)


class Stored(Section):
    format: Literal[1]
    model: Digest
    seals: list[Entry] = Field(max_length=MAX_NODES)
    certificates: dict[Name, str]
    collected_by: Name
    signature: str = Field(pattern=HEX)
    """The collector's, of all the rest. Without it anyone could take a site's seal out."""


class Receipt(NamedTuple):
    model: str
    seals: dict[str, Seal]
    signed: list[Signed]


def of(signed: Sequence[Signed]) -> Receipt:
    """`signed` must be seals of one model."""
    statements = sorted(((each.read(), each) for each in signed), key=lambda pair: name_order(pair[0].site))
    seals = {statement.site: statement.body for statement, _ in statements if isinstance(statement.body, Seal)}
    return Receipt(next(iter(seals.values())).model, seals, [each for _, each in statements])


def write(path: Path, receipt: Receipt, name: str, keys: Keyring) -> None:
    content = {
        "format": 1,
        "model": receipt.model,
        "seals": [{"statement": json.loads(each.text), "signature": each.signature.hex()} for each in receipt.signed],
        "certificates": {site: keys.certificates[site].decode() for site in (*receipt.seals, name)},
        "collected_by": name,
    }
    files.write_json(path, content | {"signature": keys.sign(canonical(content)).hex()})


def beside(model: Path) -> Path:
    return files.beside(model, RECEIPT)


def check(model: Path, run: Run, keys: Keyring | None) -> Receipt:
    """The receipt beside `model`, or else a PhalanxError that says why it does not vouch for it.

    With no `keys` it can only be checked against the certificates that it holds itself.
    """
    path = beside(model)
    stored, signed = _read(path)
    try:
        own = Keyring({site: pem.encode() for site, pem in stored.certificates.items()})
    except ValueError:
        raise PhalanxError(f"{path} is damaged: it holds something that is not a certificate") from None
    keys = keys or own
    for each in signed:
        statement = each.read()
        if statement.run != (ours := f"{run.name}/{run.seed}"):
            raise PhalanxError(f"{path} is another run's: its name and seed are {statement.run!r}, and not {ours!r}")
        if statement.site not in run.members:
            raise PhalanxError(f"{path} is signed by {statement.site}, which is not a member of this run")
        if not keys.verify(statement.site, each):
            raise PhalanxError(f"{statement.site}'s signature in {path} does not match its statement and certificate")
        if not isinstance(statement.body, Seal) or statement.body.model != stored.model:
            raise PhalanxError(f"{statement.site} has signed another model than the one that {path} names")
    whole = Signed(canonical(stored.model_dump(exclude={"signature"})), bytes.fromhex(stored.signature))
    if not signed or not keys.verify(stored.collected_by, whole):
        raise PhalanxError(f"{path} is not as {stored.collected_by} wrote it: a signature was taken out or altered")
    receipt = of(signed)
    if not verdict.are_enough(run.members, receipt.seals):
        raise PhalanxError(f"{path} is signed by one site only")
    if 2 * sum(seal.run_file == run.digest for seal in receipt.seals.values()) < len(receipt.seals):
        raise PhalanxError(f"{path} is another run's: its signers ran a run file with other settings than this one")
    require_unchanged(model)
    return receipt


def require_unchanged(model: Path) -> None:
    """Raises PhalanxError if the model has a receipt that names another hash."""
    if beside(model).exists() and (found := sha256(model)) != (named := _read(beside(model))[0].model):
        raise PhalanxError(f"{model} is not the model that was signed: its SHA-256 is {found}, not {named}")


def signers(model: Path) -> list[str]:
    """Who a model's receipt, if it has one, says has signed it. Nothing is checked."""
    return [each.read().site for each in _read(beside(model))[1]] if beside(model).exists() else []


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(path: Path) -> tuple[Stored, list[Signed]]:
    if not path.is_file():
        raise PhalanxError(f"there is no {path}, so nobody has signed this model")
    try:
        with path.open(encoding="utf-8-sig") as file:
            stored = Stored.model_validate_json(file.read(MAX_BYTES))
        signed = [Signed(canonical(each.statement), bytes.fromhex(each.signature)) for each in stored.seals]
        for each in signed:
            each.read()
    except (ValueError, Violation):
        raise PhalanxError(f"{path} is damaged, or is the receipt of a later release") from None
    return stored, signed
