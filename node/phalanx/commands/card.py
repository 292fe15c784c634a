"""`phalanx card`: all that a site tells the others before a run, in one file that a person can read."""

import tomllib
from pathlib import Path
from typing import Any, Self

from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import Field, ValidationError, model_validator

from phalanx.commands import columns
from phalanx.commands.columns import Source
from phalanx.errors import PhalanxError
from phalanx.run import writing
from phalanx.run.fields import Address, Name, Section
from phalanx.run.roster import PeerEntry
from phalanx.run.task_section import Reading
from phalanx.store import files
from phalanx.tables.summary import Table
from phalanx.transport import identity

MAX_BYTES = 8 << 20
NOTES = {
    "": "A Phalanx card. Read it, then send it to whoever runs `phalanx assemble`. It holds no secret key.",
    "rows": "The site's weight in the run.",
    "reading": "How the site's file is written.",
    "table.columns": (
        "Each figure is rounded, and rests on at least five rows. `range` is the means of the five lowest and the\n"
        "five highest values, and `groups` those of equal groups from low to high. Dates are whole years.\n"
        "Of an unused column only the name is told."
    ),
}


class Card(Section):
    name: Name
    address: Address | None = None
    relay: bool = False
    rows: int | None = Field(default=None, ge=1, lt=2**40)
    certificate: str = Field(pattern=f"^{writing.PEM.pattern}$", max_length=10_000)
    reading: Reading = Reading()
    table: Table | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.relay and (not self.address or self.table or self.rows):
            raise ValueError("a relay needs an address, and has no data")
        if self.table and not self.rows:
            raise ValueError("a table needs its `rows`")
        return self

    def entry(self) -> dict[str, Any]:
        """For [[peers]] or [[relays]]."""
        return self.model_dump(include={"name", "address", "rows", "certificate"}, exclude_none=True)


def write(name: str, address: str | None, relay: bool, rows: int | None, source: Source | None, folder: Path) -> Path:
    """Write NAME.card in `folder`, and a key in its keys/ unless there is one."""
    document: dict[str, Any] = {"name": name, "address": address, "relay": relay, "rows": rows}
    blank = "-----BEGIN CERTIFICATE-----\nA\n-----END CERTIFICATE-----\n"
    _validate("this card", document | {"certificate": blank, "rows": rows or (source and 1)})
    if source:
        survey = source.survey("others")
        print(*columns.decisions(survey), sep="\n")
        document |= {"rows": rows or survey.rows, "reading": source.reading, "table": survey.table}
    card = _validate("this card", document | {"certificate": _certificate(name, folder / "keys")})
    with files.replacing(path := folder / f"{name}.card") as scratch:
        scratch.write_text(writing.dumps(card.model_dump(exclude_defaults=True), NOTES), encoding="utf-8")
    return path


def read(path: Path) -> Card:
    """A card comes from another site, and may hold anything."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise PhalanxError(f"{path} is not a card: it is larger than {MAX_BYTES >> 20} MiB")
        card = _validate(str(path), tomllib.loads(content.decode("utf-8-sig")))
    except OSError as error:
        raise PhalanxError(f"cannot read the card {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        cause = writing.shown(str(error)[:200])
        raise PhalanxError(f"{path} is not a card ({cause}); ask for it again, as an attachment") from None
    # Only what the library makes of the certificate goes on, so that nothing can ride along in it.
    return card.model_copy(update={"certificate": _pem(card.name, card.certificate)})


def _validate(what: str, document: dict[str, Any]) -> Card:
    try:
        return Card.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part)[:60] for part in problem["loc"])
        cause = (
            "should be one PEM certificate" if key == "certificate" else problem["msg"].removeprefix("Value error, ")
        )
        raise PhalanxError(writing.shown(f"{what} is refused: {key}{': ' * bool(key)}{cause}")) from None


def _pem(name: str, source: str | Path) -> str:
    return identity.certificate(PeerEntry(name=name, certificate=source)).public_bytes(Encoding.PEM).decode()


def _certificate(name: str, keys: Path) -> str:
    key, certificate = keys / f"{name}.key", keys / f"{name}.crt"
    if not key.exists():
        identity.generate(name, keys)
    elif not certificate.exists():
        raise PhalanxError(
            f"{key} has no {certificate.name} beside it; put that back, or move the key away for a new one"
        )
    return _pem(name, certificate)
