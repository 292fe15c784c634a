"""Running a node as a process of its own. Only here may process-wide settings change."""

import asyncio
import contextlib
import ctypes
import gc
import os
import platform
import signal
import sys
from pathlib import Path

import uvloop

from phalanx.daemon.monitor import Monitor
from phalanx.daemon.node import Node
from phalanx.store.results import Result

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -2, -3, -8


def tune_allocator() -> None:
    """Keep freed memory in the process: glibc would hand back, and fault in again, every round's buffers."""
    if platform.libc_ver()[0] == "glibc":
        settings = {M_MMAP_THRESHOLD: 1 << 30, M_TRIM_THRESHOLD: (1 << 31) - 1, M_TOP_PAD: 16 << 20, M_ARENA_MAX: 1}
        for option, value in settings.items():
            ctypes.CDLL(None).mallopt(option, value)


def _schedule_as_batch() -> None:
    """Otherwise every message that arrives throws a busy thread off its core, and out of its cache."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # Some container sandboxes refuse.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def serve(node: Node, listen: str | None, folder: Path, metrics: str | None = None) -> Result:
    """Run `node` to its end. SIGTERM or Ctrl-C makes it save and stop; a second one ends it at once."""

    async def main() -> Result:
        loop = asyncio.get_running_loop()

        def stop(number: signal.Signals) -> None:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
            node.exchange.stop()

        for number in (signal.SIGTERM, signal.SIGINT):
            if signal.getsignal(number) is not signal.SIG_IGN:
                loop.add_signal_handler(number, stop, number)

        watching = asyncio.create_task(monitor.watch())
        try:
            return await node.run(listen)
        finally:
            watching.cancel()

    _schedule_as_batch()
    monitor, state = Monitor(node, folder), "failed"
    if metrics:
        monitor.serve_metrics(metrics)
    gc.freeze()  # A full collection over torch's own objects would stall a round.
    try:
        state = (result := uvloop.run(main())).state
    finally:
        monitor.close(state)
    return result
