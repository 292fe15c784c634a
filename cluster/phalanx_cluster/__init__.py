"""Many nodes at once: the local launcher, fault injection and summaries."""
