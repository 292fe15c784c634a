"""One running node: the only place that joins the other parts to a clock, a socket and a disk."""
