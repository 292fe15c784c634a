"""The tensor work of a round, for a node and the agents that it hosts. Real and simulated nodes share it."""
