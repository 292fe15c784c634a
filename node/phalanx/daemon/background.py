"""The event loop on which a process's links live, so that heartbeats flow however long a step takes."""

import asyncio
import threading
from functools import cache

import uvloop

_LOCK = threading.Lock()


def loop() -> asyncio.AbstractEventLoop:
    """One for every node of the process, and never closed: gRPC keeps using a loop that it has seen."""
    with _LOCK:
        return _start()


@cache
def _start() -> asyncio.AbstractEventLoop:
    started = uvloop.new_event_loop()
    threading.Thread(target=started.run_forever, name="phalanx", daemon=True).start()
    return started
