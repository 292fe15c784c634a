"""`phalanx.join`: a node inside a training loop of your own."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from phalanx.daemon import site
from phalanx.daemon.node import Node
from phalanx.errors import PhalanxError
from phalanx.learning.algorithms.own_loop import OwnLoop
from phalanx.learning.task import Data, Task
from phalanx.protocol import horizon
from phalanx.protocol.work import ENDLESS, Event
from phalanx.store import wording
from phalanx.store.results import Result
from phalanx.training.rehearsal import Rehearsal

log = logging.getLogger("phalanx")
Location = str | os.PathLike[str]


def join(
    run_file: Location,
    name: str,
    model: nn.Module,
    *,
    loss: Callable[[Any, Any], Tensor] | None = None,
    sample: Data | None = None,
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
    step: Callable[[Any, Any], Any] | None = None,
    local: Sequence[str] = (),
    unfreezes: Sequence[str] | None = None,
    steps: int | None = None,
    key: Location | None = None,
    listen: str | None = None,
    out: Location | None = None,
) -> "Peer":
    """Take part in a run as `name`. Use the result in a `with` or `async with` block.

    Seed torch before you build `model`: every site must start from the same values.
    With `loss` and `sample`, some of this site's data, it can host an agent for a lost peer. The agent steps
    with `optimizer(parameters)`, or else as the run file's [training] says.
    `step`, `local` and `unfreezes` are as in a `Task`, and `step` may take the place of `loss`.
    With `steps`, the number that your loop will take, a site with fewer than others spreads them over the run.
    With `out`, it keeps checkpoints and results there, and resumes from them.
    """
    here = site.load(Path(run_file), name, (), Path(key) if key else None, None, listen)
    if (loss is None and step is None) != (sample is None):
        raise PhalanxError("join takes `loss` and `sample` together, or `step` and `sample`")
    if steps is not None and not (isinstance(steps, int) and 0 <= steps < ENDLESS):
        raise PhalanxError(f"`steps` is the number of times that your loop will call exchange(), not {steps!r}")
    if here.run.privacy or here.run.training.compare_alone or here.run.training.algorithm != "dsgd":
        raise PhalanxError("with join your loop takes the steps: remove [privacy], algorithm and compare_alone")
    data = TensorDataset(torch.empty(0), torch.empty(0)) if sample is None else sample
    loss = loss or nn.functional.cross_entropy
    task = Task(model, data, loss=loss, optimizer=optimizer, step=step, local=local, unfreezes=unfreezes)
    run = here.run
    if sample is None:
        run = run.model_copy(update={"fill_in": run.fill_in.model_copy(update={"memory_mb": 0.0})})
    learner = OwnLoop(task, run.training, (run.seed, run.members.index(name)))
    learner.planned_steps = steps or 0
    node = Node(run, here.identity, Path(out) if out else None, learner=learner)
    return Peer(node, learner, Rehearsal(model, None if sample is None else learner), here.listen)


class Peer:
    """Entering waits for the other sites. Leaving stays until they have finished too, so that all end with one model.

    Its links live on a thread of their own, so heartbeats flow however long your steps take.
    """

    def __init__(self, node: Node, learner: OwnLoop, rehearsal: Rehearsal, listen: str | None) -> None:
        self._node, self._learner, self._rehearsal, self._listen = node, learner, rehearsal, listen
        self.result: Result | None = None
        """After the block: the `verdict`, the `findings` behind it, and the `model`'s hash, as in result.json."""
        self._entered = False
        self._undone = self._steps = 0
        self._may_rehearse = not horizon.obstacle(node.config, node.name)
        learner.find_optimizer = rehearsal.optimizer
        learner.hand_back()

    @property
    def round(self) -> int:
        return self._node.round if self._node.logbook.length is None else self._node.logbook.length

    @property
    def disagreement(self) -> float | None:
        """After the block: the distance to the median neighbour's model, as a share of this one's length."""
        return self._node.trainer.node.disagreement

    def exchange(self) -> bool:
        """Send the model, wait for the neighbours', and mix them into it in place.

        Returns False once no neighbour is left, or this site has left. Your step is then undone, with a warning, so
        the model stays as it was last mixed.
        """
        if not self._entered:
            raise PhalanxError("call exchange() inside the `with phalanx.join(...)` block")
        self._rehearsal.note_exchange()
        if self._round():
            self._keep_pace()
            return True
        self._undone += 1
        if self._undone == 1 and self._node.ending:
            log.warning("%s, so each step is undone from here on: end your loop", self._node.ending.reason)
        return False

    async def exchange_async(self) -> bool:
        """As `exchange`, without blocking your event loop."""
        return await asyncio.to_thread(self.exchange)

    def __enter__(self) -> Self:
        try:
            self._node.open(self._listen)
        except BaseException:
            self._node.abandon()
            raise
        self._entered = True
        self._rehearsal.watch(lessons=self._may_rehearse)
        return self

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        node = self._node
        self._rehearsal.close()
        try:
            if kind is None:
                self._stay()
        finally:
            self._entered = False
            if self._undone:
                node.logbook.record(
                    Event(node.round, "steps-undone", None, f"the loop's last {self._undone} steps were undone")
                )
            self._conclude()

    def _conclude(self) -> None:
        self.result = result = self._node.close()
        self._learner.hand_back()
        if result.verdict:
            level = logging.INFO if result.verdict == "complete" else logging.WARNING
            log.log(level, "%s", wording.last_line(result.verdict, result.findings, result.model))

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await asyncio.to_thread(self.__exit__, kind, None, None)

    def _round(self) -> bool:
        try:
            if not self._node.step:
                self._learner.descend()
                return False
            # The caller may be inside `no_grad` or `autocast`, which are not meant for the rule's arithmetic.
            with torch.enable_grad(), torch.autocast(self._learner.model.device.type, enabled=False):
                return self._node.exchange()
        finally:
            self._learner.hand_back()

    def _keep_pace(self) -> None:
        """Take steps for the loop until it is as far through the run as through its own steps.

        Its learning-rate schedule and its pauses then fall where the longest loop's do.
        """
        node, planned = self._node, self._learner.planned_steps
        self._steps += 1
        if self._steps > planned or not node.step:
            return
        due = self._steps * min(node.step.longest_loop, horizon.OPEN_STRETCH * planned) // planned
        while node.step and node.round < due and self._may_rehearse and not self._rehearsal.obstacle():
            self._rehearsal.step(at_mean_rate=False)
            self._round()

    def _stay(self) -> None:
        node = self._node
        if self._learner.has_moved():
            self.exchange()  # A step since the last exchange goes into one more ordinary round.
        if node.step:
            node.run_out_of_steps(self._rehearsal.obstacle())
        while node.step:
            if node.step.trains:
                self._rehearsal.step()
            self._round()
