"""Function-space regularisation: as DJAM, but the distance is between outputs on probe inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from phalanx.aggregation.rule import TINY, Neighbour, Verdicts
from phalanx.errors import PhalanxError
from phalanx.learning.algorithms.personal import Personal
from phalanx.learning.batches import Batch

PROBES = 64


class Fsr(Personal):
    _probes: Batch | None = None
    """Uniform random inputs, with the neighbours' mean outputs as targets."""

    @torch.no_grad()
    def tie(self, neighbours: Sequence[Neighbour], verdicts: Verdicts) -> None:
        self._probes = None
        if neighbours and self.batch:
            probes = Batch([self._draw(self.batch)], None)
            clipped = (self.h.lerp(neighbour.half, verdicts[neighbour.name] or 0.0) for neighbour in neighbours)
            self._probes = probes._replace(targets=torch.stack([self.outputs_at(x, probes) for x in clipped]).mean(0))

    def pull(self) -> None:
        if self._probes:
            x = self.x.detach().requires_grad_()
            distance = (self.outputs_at(x, self._probes) - self._probes.targets).square().sum() / (2 * PROBES)
            [gradient] = torch.autograd.grad(distance, x)
            # Polyak's step is the most that is safe: with wide inputs or a strong coupling the plain one diverges.
            limit = distance.item() / (gradient.square().sum().item() + TINY)
            self.x.add_(gradient, alpha=-min(self.lr * self.training.coupling, limit))

    def _draw(self, batch: Batch) -> Tensor:
        rows = batch.features()
        if rows is None:
            raise PhalanxError("fsr draws probe inputs, so the model must take one floating-point tensor")
        low, high = self.task.input_range or (float(rows.min()), float(rows.max()))
        # Centred on zero, or the probes' common mean would swamp every other direction.
        low, high = -max(-low, high), max(-low, high)
        generator = torch.Generator().manual_seed(hash((*self.seed, self.position)))
        return (low + (high - low) * torch.rand(PROBES, *rows.shape[1:], generator=generator)).to(rows)
