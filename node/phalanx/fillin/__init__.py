"""Standing in for a lost peer: what is remembered of it, the data made from that, and who hosts its agent."""
