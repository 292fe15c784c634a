"""The whole protocol, as one state machine: `core.Core`. Nothing here does I/O, and time is always an argument."""
