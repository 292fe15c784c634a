"""The Gaussian mechanism of one step, and the clipping norm that it finds as it goes.

The norm follows a quantile of the rows' gradient norms, as in Andrew, Thakkar, McMahan and Ramaswamy,
"Differentially Private Learning with Adaptive Clipping". The count that steers it is one more coordinate of the same
noisy release, so a step costs exactly what the accountant is told.
"""

import math
import secrets

from torch import Tensor

from phalanx.learning.privacy import randomness
from phalanx.learning.privacy.accounting import Spending
from phalanx.run.config import Privacy

COUNT_SHARE = 0.05
"""The share of a step's squared sensitivity that the count takes. It adds 2.6% to the gradient's noise."""
FIRST_NORM, LEAST_NORM = 1.0, 1e-3
MOST_DRIFT = 0.6
"""How far the noise of the whole run may move a parameter. More noise makes longer gradients, which ask for more."""


class Mechanism:
    def __init__(self, privacy: Privacy, plan: Spending, rows: int, size: int, lr: float) -> None:
        """For a site with `rows` rows and a model with `size` trainable values."""
        self.adapts, self.batch = privacy.max_grad_norm is None, plan.rate * rows
        self._gradient_noise = plan.noise_multiplier / math.sqrt(1 - COUNT_SHARE * self.adapts)
        self._count_noise = plan.noise_multiplier / math.sqrt(COUNT_SHARE) / 2
        # Clipping biases the mean and a longer norm adds noise, so the louder the noise, the more rows are clipped.
        self._to_clip = min(0.5, max(0.05, 0.1 * plan.noise_multiplier * math.sqrt(size) / self.batch))
        # Where the count is mostly noise the norm moves slowly, so that it does not wander.
        self._pace = min(0.2, 0.025 * (self.batch / self._count_noise) ** 2)
        self._most = MOST_DRIFT * self.batch / (lr * plan.noise_multiplier * math.sqrt(plan.steps))
        if not privacy.epsilon:
            self._most = max(self._most, FIRST_NORM)  # Whoever states the noise has asked for that much of it.
        self.norm = privacy.max_grad_norm or min(FIRST_NORM, self._most)

    def release(self, total: Tensor, rows: int, clipped: int) -> None:
        """Turn `total`, a sum over `rows` rows of which `clipped` were cut to `norm`, into their noisy mean."""
        randomness.add_noise(total, self._gradient_noise * self.norm)
        total.div_(self.batch)
        if self.adapts:
            # Each row adds a half or takes a half away.
            count = clipped - rows / 2 + secrets.SystemRandom().normalvariate(0, self._count_noise)
            excess = 0.5 + count / self.batch - self._to_clip
            self.norm = min(self._most, max(LEAST_NORM, self.norm * math.exp(self._pace * excess)))
