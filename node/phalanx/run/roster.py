"""The machines that a run file lists."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PlainValidator, TypeAdapter, ValidationInfo

from phalanx.run.fields import Address, LocalPath, Name, Section


def _text_or_path(value: object, info: ValidationInfo) -> str | Path:
    if not isinstance(value, str | Path):
        raise ValueError("should be PEM text or a path, in quotes")
    if isinstance(value, str) and "-----BEGIN" in value:
        return value
    return _PATH.validate_python(value, context=info.context)


_PATH: TypeAdapter[Path] = TypeAdapter(LocalPath)
Certificate = Annotated[str | Path, PlainValidator(_text_or_path)]
"""A `str` is PEM text. `phalanx.transport.identity.certificate` reads either kind."""


class PeerEntry(Section):
    name: Name
    """Letters, digits, ".", "_" and "-"."""
    certificate: Certificate
    """Its certificate as PEM text, or the path of the file that its `phalanx keygen` wrote."""
    address: Address | None = None
    """host:port. Left out, the site only dials."""
    fill_in: bool = True
    """False: it is never remembered or replaced."""
    rows: int | None = Field(default=None, ge=1, lt=2**40)
    """The site's agreed weight. Give it for all sites or for none. `cluster` and `simulate` count the rows."""


class RelayEntry(Section):
    name: Name
    """As for a peer."""
    certificate: Certificate
    """As for a peer."""
    address: Address
    """host:port."""
