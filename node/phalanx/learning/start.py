"""Whether two sites start from one model, and if not, in which tensor they differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from phalanx.errors import PhalanxError
from phalanx.learning.learner import Learner


@dataclass(frozen=True)
class Start:
    """What is compared of a site's model, for sites that are built in one process."""

    site: str
    layout: str
    names: Sequence[str]
    fingerprint: Sequence[float]

    @classmethod
    def of(cls, site: str, learner: Learner) -> Self:
        return cls(site, learner.layout(), learner.flat.names(), learner.flat.fingerprint())

    def require(self, other: "Start") -> None:
        if reason := difference(self.names, self.fingerprint, other.fingerprint, self.layout == other.layout):
            raise PhalanxError(f"{other.site} cannot train with {self.site}: {reason}")


def difference(names: Sequence[str], ours: Sequence[float], theirs: Sequence[float], same_layout: bool) -> str | None:
    """In words, the first difference between two fingerprints. `names` are those of `ours`."""
    for name, one, other in zip_longest(names, ours[::2], theirs[::2]):
        if one != other:
            place = f"at {name}" if name else "in having more tensors"
            return f"it has a different model: the layout differs {place}; name what is each site's own in `local`"
    if not same_layout:
        return "it has a different model: the layout (which parameters are trained, or the CSV schema) differs"
    for name, one, other in zip(names, ours[1::2], [*theirs[1::2], math.nan], strict=False):
        if not math.isclose(one, other, rel_tol=1e-4, abs_tol=1e-3):
            return (
                f"its initial model differs in {name}; if that is each site's own, name it in `local`, "
                "or else call torch.manual_seed with one seed just before you make the model"
            )
    return None
