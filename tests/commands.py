"""The `phalanx` command in real processes that do not each have to import torch."""

import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from phalanx_cluster.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["phalanx_cluster.launcher", "phalanx_cluster.cli", "sklearn.datasets"])


class Done(NamedTuple):
    status: int
    output: str

    @property
    def last_line(self):
        return self.output.splitlines()[-1]


class Command:
    def __init__(self, *arguments, file_size=None):
        """`file_size` is the most that it can write to one file, which makes its disk seem full."""
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = CONTEXT.Process(target=_main, args=([*map(str, arguments)], self._log.name, file_size))
        self.process.start()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait(self, seconds=90):
        self.process.join(seconds)
        self.process.kill()
        assert "Traceback" not in self.output and self.process.exitcode is not None, self.output
        return Done(self.process.exitcode, self.output)


def phalanx(*arguments):
    return Command(*arguments).wait()


def _main(arguments, log, file_size):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
    torch.set_num_threads(1)
    sys.argv = ["phalanx", *arguments]
    main()
