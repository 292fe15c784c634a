"""Callbacks that join a run from inside another library's training loop."""
