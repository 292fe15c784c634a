"""Numbers on which the protocol, the rule and fill-in must agree."""

OPENING_ROUNDS = 8
"""Fill-in reads each neighbour's frames of these first rounds, so every algorithm waits for them.

Later rounds say little: the models have drifted apart, and the gradients are small.
"""
MAX_AGE = 30
"""A frame is mixed for at most this many rounds after the one that first used it."""
MAX_MOMENT_BYTES = 1 << 17
"""The most that a frame spends on an optimiser's second moment."""
