"""Choosing the sampling rate and the noise. Of the data, only the number of rows is used."""

import math

from phalanx.learning.privacy import accounting
from phalanx.learning.privacy.accounting import Spending
from phalanx.run.config import Privacy, Training

LARGEST_BATCH = 2048
"""A site with enough rows to want more has little noise anyway, and should not pay for more computation."""


def make(privacy: Privacy, training: Training, rows: int, steps: int) -> Spending:
    """How a site with `rows` rows takes the `steps` steps of the whole run."""
    batch = float(training.batch_size)
    if privacy.epsilon and "batch_size" not in training.model_fields_set:
        # Larger batches dilute the noise until the multiplier reaches about 1.5, as it does at this rate.
        batch = max(batch, min(LARGEST_BATCH, rows * privacy.epsilon / (3 * math.sqrt(steps))))
    rate = min(1.0, batch / rows)
    if privacy.epsilon:
        return Spending(accounting.noise_for(privacy.epsilon, privacy.delta, rate, steps), rate, steps)
    return Spending(privacy.noise_multiplier or 1.0, rate, steps)
