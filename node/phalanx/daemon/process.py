"""Running a node as a process of its own. Only here may process-wide settings change."""

import contextlib
import ctypes
import gc
import os
import platform
import signal
import sys
from collections.abc import Callable

from phalanx.daemon.node import Node
from phalanx.store.results import Result

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -2, -3, -4, -8


def tune_allocator() -> None:
    """Keep freed memory in the process: glibc would hand back, and fault in again, every round's buffers."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(M_MMAP_THRESHOLD, 1 << 30):
            # Before 2.35 the most is 32 MiB, and any other setting fixes the threshold at 128 KiB.
            mallopt(M_MMAP_MAX, 0)
        for option, value in {M_TRIM_THRESHOLD: (1 << 31) - 1, M_TOP_PAD: 16 << 20, M_ARENA_MAX: 1}.items():
            mallopt(option, value)


def _schedule_as_batch() -> None:
    """Otherwise every message that arrives throws a busy thread off its core, and out of its cache."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # Some container sandboxes refuse.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def serve(build: Callable[[], Node], listen: str | None, metrics: str | None = None) -> Result:
    """Build a node and run it to its end. SIGTERM or Ctrl-C makes it save and stop; a second one ends it at once."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        node.stop()

    _schedule_as_batch()  # Threads that start later inherit it.
    node = build()
    if metrics and node.monitor:
        node.monitor.serve_metrics(metrics)
    gc.freeze()  # A full collection over torch's own objects would stall a round.
    gc.set_threshold(20_000)  # A round makes hundreds of objects that die young, and no cycles.
    for number in (signal.SIGTERM, signal.SIGINT):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, stop)
    return node.run(listen)
