"""The models that a site may end with: its own, and those of other sites that are close to it."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from phalanx.learning.flat import like
from phalanx.protocol.messages import Want
from phalanx.protocol.work import Holding
from phalanx.store.model_file import Contents, fingerprint, serialise
from phalanx.training.agreement import same_but_for_rounding
from phalanx.training.trainer import Trainer

VECTOR = "/vector"
"""Its name beside the frozen tensors', in what one site sends another."""


class Candidate(NamedTuple):
    vector: Tensor
    frozen: Mapping[str, Tensor]
    frozen_digest: str


class Frozen:
    """Digests of the frozen parameters, which may be huge. They are taken before the run, when nobody waits."""

    def __init__(self, trainer: Trainer) -> None:
        self._known: dict[Tensor, str] = {
            each: fingerprint({"": each}) for each in trainer.learner.flat.parts.frozen.values()
        }

    def digest(self, tensors: Mapping[str, Tensor]) -> str:
        return fingerprint({name: self._known.get(each) or fingerprint({"": each}) for name, each in tensors.items()})


class Candidates:
    """Make it after the last round."""

    def __init__(self, trainer: Trainer, origin: Mapping[str, str], frozen: Frozen) -> None:
        self.contents = contents = Contents(trainer.learner, origin)
        self._learner, self._frozen, self._vicinity = trainer.learner, frozen, trainer.vicinity()
        self._own = own = Candidate(self._vicinity.own, contents.frozen, frozen.digest(contents.frozen))
        self.holding = Holding(self._digest(own), own.frozen_digest, frozenset(contents.extras))
        self._held = {self.holding.model: own}

    def lend(self, want: Want) -> bytes:
        if not (held := self._held.get(want.model)):
            return b""
        return serialise({VECTOR: held.vector, **({} if held.frozen_digest == want.frozen else held.frozen)}, {})

    def inspect(self, model: str, data: bytes) -> bool:
        """Keep the model in `data` if it has this digest and is close to the site's own."""
        own = self._own
        try:
            frozen = load(data)
            vector = frozen.pop(VECTOR)
        except (SafetensorError, KeyError, RuntimeError, ValueError, TypeError):
            return False
        if (vector.shape, vector.dtype) != (own.vector.shape, own.vector.dtype):
            return False
        if frozen and not (
            frozen.keys() == own.frozen.keys()
            and all(same_but_for_rounding(own.frozen[name].detach().cpu(), each) for name, each in frozen.items())
        ):
            return False
        offered = own._replace(vector=vector.to(own.vector.device))
        if frozen:
            offered = offered._replace(frozen=frozen, frozen_digest=self._frozen.digest(frozen))
        if accepted := self._digest(offered) == model and self._vicinity.holds(offered.vector):
            self._held[model] = offered
        return accepted

    @torch.no_grad()
    def settle(self, model: str, extras: Collection[str]) -> bytes:
        """Give the learner this model, and return its file."""
        chosen, flat = self._held[model], self._learner.flat
        if chosen is not self._own:
            self._learner.model.copy_(chosen.vector)
            for index in flat.dormant:
                flat.parameters[index].copy_(like(flat.views[index], flat.parameters[index]))
            for name, tensor in chosen.frozen.items():
                self._own.frozen[name].copy_(tensor)
            flat.refresh()
        return self.contents.shared(extras)

    def _digest(self, candidate: Candidate) -> str:
        return fingerprint({VECTOR: candidate.vector, "/frozen": candidate.frozen_digest, **self.contents.essential})
