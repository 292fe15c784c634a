"""Eight bits a value, to within 1/250 of the block's largest."""

from torch import Tensor

from phalanx.training.quantisers.quantiser import LEAST_SCALE


class Int8:
    bits = 8
    keeps = 1.0

    def write(self, change: Tensor, codes: Tensor, scales: Tensor, sequence: int) -> None:
        # Dividing by 126 leaves room for rounding the scale down to bfloat16.
        largest = change.abs().amax(dim=1, keepdim=True)
        largest.copy_(scales.copy_(largest.clamp_min_(LEAST_SCALE).div_(126)))
        codes.copy_(change.div_(largest).round_())

    def read(self, change: Tensor, codes: Tensor, sequence: int) -> None:
        change.copy_(codes)
