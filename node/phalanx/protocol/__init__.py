"""Rounds and membership as state machines. Nothing here does I/O, and time is always an argument."""
