"""The parts of DP-SGD. `phalanx.learning.algorithms.private` puts them together."""
