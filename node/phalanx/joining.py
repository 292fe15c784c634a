"""`phalanx.join`: a node inside a training loop of your own."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import torch
import uvloop
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from phalanx.daemon import site
from phalanx.daemon.exchange import Stranded
from phalanx.daemon.node import Node
from phalanx.daemon.trainer import Frames
from phalanx.daemon.worker import Worker
from phalanx.errors import PhalanxError
from phalanx.learning.algorithms.own_loop import OwnLoop
from phalanx.learning.task import Data, Task
from phalanx.protocol.messages import Decision, Event, Goodbye

T = TypeVar("T")
Location = str | os.PathLike[str]
ENDLESS = 2**47


def join(
    run_file: Location,
    name: str,
    model: nn.Module,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    sample: Data | None = None,
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
    key: Location | None = None,
    listen: str | None = None,
    out: Location | None = None,
) -> "Peer":
    """Take part in a run as `name`. Use the result in a `with` or `async with` block.

    Seed torch before you build `model`: every site must start from the same values.
    With `loss` and `sample`, some of this site's data, it can host an agent for a lost peer. The agent steps
    with `optimizer(parameters)`, or else as the run file's [training] says.
    With `out`, it keeps checkpoints and results there, and resumes from them.
    """
    here = site.load(Path(run_file), name, (), Path(key) if key else None, None, listen)
    if (loss is None) != (sample is None):
        raise PhalanxError("join takes `loss` and `sample` together")
    if here.run.privacy or here.run.training.compare_alone or here.run.training.algorithm != "dsgd":
        raise PhalanxError("with join your loop takes the steps: remove [privacy], algorithm and compare_alone")
    data = TensorDataset(torch.empty(0), torch.empty(0)) if sample is None else sample
    task = Task(model, data, loss=loss or nn.functional.cross_entropy, optimizer=optimizer)
    run = here.run.model_copy(update={"rounds": ENDLESS})
    if sample is None:
        run = run.model_copy(update={"fill_in": run.fill_in.model_copy(update={"memory_mb": 0.0})})
    learner = OwnLoop(task, run.training, (run.seed, run.members.index(name)))
    return Peer(Node(run, here.identity, Path(out) if out else None, learner=learner), learner, here.listen)


class Peer:
    """Entering waits for the other sites. Leaving runs the mixing-only rounds, so that all end with one model.

    Its links live on a thread of their own, so heartbeats flow however long your steps take.
    """

    def __init__(self, node: Node, learner: OwnLoop, listen: str | None) -> None:
        self._node, self._learner, self._listen = node, learner, listen
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stranded = False
        learner.hand_back()

    @property
    def round(self) -> int:
        return min(self._node.round, self._node.trainer.node.rounds)

    @property
    def disagreement(self) -> float | None:
        """After the block: the distance to the median neighbour's model, as a share of this one's length."""
        return self._node.trainer.node.disagreement

    def exchange(self) -> bool:
        """Send the model, wait for the neighbours', and mix them into it in place.

        Returns False once no neighbour is left. Your step is then undone, so the model stays as it was last mixed.
        """
        if self._loop is None:
            raise PhalanxError("call exchange() inside the `with phalanx.join(...)` block")
        if self._stranded:
            self._learner.descend()
        else:
            try:
                self._aside(self._node.mix, self._on_loop(self._trade(self._aside(self._node.step))))
            except Stranded as reason:
                self._stranded = True
                self._node.record(Event(self._node.round, "stranded", None, str(reason)))
            finally:
                self._learner.hand_back()
            return not self._stranded
        self._learner.hand_back()
        return False

    async def exchange_async(self) -> bool:
        """As `exchange`, without blocking your event loop."""
        return await asyncio.to_thread(self.exchange)

    def __enter__(self) -> Self:
        self._loop = _LOOP.get()
        try:
            self._on_loop(self._open())
        except BaseException:
            self._close(Goodbye.STOPPING)
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        node, goodbye = self._node, Goodbye.STOPPING
        try:
            if kind is None:
                # A step since the last exchange goes into one more ordinary round.
                node.trainer.node.rounds = node.round + self._learner.has_moved()
                while not node.done and self.exchange():
                    pass
                goodbye = Goodbye.FINISHED
        finally:
            self._close(goodbye)
        node.conclude("finished" if kind is None else "stopped")

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await asyncio.to_thread(self.__exit__, kind, None, None)

    async def _open(self) -> None:
        self._worker = Worker()
        await self._node.open(self._listen, self._worker)

    async def _trade(self, frames: Frames) -> Decision:
        return await self._node.trade(frames)

    def _aside(self, work: Callable[..., T], *arguments: object) -> T:
        """Do a round's work on the caller's thread, but never at the same time as the worker's chores."""
        with self._worker.lock, torch.enable_grad():
            return work(*arguments)

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        assert self._loop
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _close(self, goodbye: Goodbye) -> None:
        self._on_loop(self._node.exchange.close(goodbye))
        self._worker.close()
        self._loop = None


class _BackgroundLoop:
    """One event loop for every peer of the process, never closed: gRPC keeps using a loop that it has seen."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def get(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = uvloop.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="phalanx", daemon=True).start()
            return self._loop


_LOOP = _BackgroundLoop()
