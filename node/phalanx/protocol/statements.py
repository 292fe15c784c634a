"""What sites sign and pass on in the closing. Each is one small JSON text, and its form is checked here."""

import json
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple, Protocol

from pydantic import Field

from phalanx.errors import Violation
from phalanx.run.config import MAX_NODES
from phalanx.run.fields import Name, Section

MAX_BYTES = 96 << 10
FINAL = 64
"""The number of a site's last ballot, however few came before it."""
MOST_ROLLS, MOST_EXTRAS, MOST_GAPS, MOST_CLASSES, MOST_METRICS, LONGEST_LABEL = 64, 2048, 128, 100, 32, 64

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Whole = Annotated[int, Field(ge=0, lt=2**53)]
Share = Annotated[float, Field(ge=0, le=1)]
Number = Annotated[float, Field(gt=-1e100, lt=1e100)]
Label = Annotated[str, Field(max_length=LONGEST_LABEL, pattern=r"^\P{C}*$")]
"""It is shown on terminals, so it holds no control character."""
GapKind = Literal["missing", "filled-in", "left-out", "withdrew", "diverged", "rested"]


class Roll(Section):
    """The members that the site has a live link to."""

    kind: Literal["roll"] = "roll"
    number: int = Field(ge=0, lt=MOST_ROLLS)
    linked: list[Name] = Field(max_length=MAX_NODES)


class Vote(Section):
    """The site holds this model, and it is close to its own. With no model, the site did not train to the end."""

    kind: Literal["vote"] = "vote"
    number: int = Field(ge=0, le=FINAL)
    model: Digest | None = None
    extras: list[Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]] = Field(default=[], max_length=MOST_EXTRAS)
    """Fingerprints of the entries that are never exchanged, and that may be in the file because all have them."""


class Gap(Section):
    """A stretch in which a site's own data did not count, in steps if the run file gives those, or else in rounds."""

    site: Name
    kind: GapKind
    since: Whole
    until: Whole | None = None
    """None if it lasted to the end."""


class Seal(Section):
    """A site's entry in the receipt."""

    kind: Literal["seal"] = "seal"
    model: Digest
    """The SHA-256 of model.safetensors."""
    run_file: Digest
    rounds: Whole
    steps: Whole | None = None
    epsilon: Number | None = None
    delta: Share | None = None
    gaps: list[Gap] = Field(default=[], max_length=MOST_GAPS)


class ClassScore(Section):
    rows: Whole
    right: Whole
    guessed: Whole


class Scores(Section):
    """The agreed model on the site's test rows. With no rows, the site has none or keeps its scores to itself."""

    kind: Literal["scores"] = "scores"
    rows: Whole = 0
    labels: Whole = 0
    """What the accuracy is a share of: rows, tokens or pixels."""
    loss: Number | None = None
    accuracy: Share | None = None
    auroc: Share | None = None
    average_precision: Share | None = None
    classes: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], ClassScore] = Field(
        default={}, max_length=MOST_CLASSES
    )
    regression: list[Number] | None = Field(default=None, min_length=3, max_length=3)
    """The mean squared error, and the targets' mean and variance."""
    metrics: dict[Label, Number] = Field(default={}, max_length=MOST_METRICS)


Body = Roll | Vote | Seal | Scores


class Statement(Section):
    site: Name
    run: str = Field(max_length=80)
    """The run's name and seed."""
    process: str = Field(pattern=r"^[0-9a-f]{16}$")
    """As in the site's hello, so that its words from an earlier run cannot pass for today's."""
    body: Body = Field(discriminator="kind")

    def text(self) -> bytes:
        return canonical(self.model_dump(exclude_none=True))


class Signed(NamedTuple):
    text: bytes
    signature: bytes

    def read(self) -> Statement:
        """Raises Violation. It does not check the signature."""
        # With one spelling for each statement, a receipt can show it as plain JSON.
        with suppress(ValueError, RecursionError):
            if len(self.text) <= MAX_BYTES and canonical(json.loads(self.text)) == self.text:
                return Statement.model_validate_json(self.text)
        raise Violation("it sent a malformed statement")


class Signer(Protocol):
    def sign(self, text: bytes) -> bytes: ...

    def verify(self, site: str, signed: Signed) -> bool: ...


def canonical(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
