"""One node: its trainer, its exchange and its folder, and the round that joins them."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable
from functools import partial
from pathlib import Path

import torch

from phalanx import tasks
from phalanx.daemon.exchange import Exchange, Stopped, Stranded
from phalanx.daemon.folder import Folder
from phalanx.daemon.hooks import Hooks
from phalanx.daemon.trainer import Frames, Trainer
from phalanx.daemon.worker import Worker
from phalanx.learning import algorithms
from phalanx.learning.algorithms.private import Private
from phalanx.learning.evaluation import PROGRESS_ROWS, Score
from phalanx.learning.learner import Learner
from phalanx.protocol.messages import Decision, Event, Goodbye
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.store import results
from phalanx.store.ledger import Ledger
from phalanx.store.results import Ending, Result
from phalanx.store.telemetry import Journal, Timing
from phalanx.transport import handshake
from phalanx.transport.identity import Identity

log = logging.getLogger("phalanx")


class Node:
    """Building one loads the task and any checkpoint, and raises PhalanxError if either is at fault.

    `run` drives it through `open`, then `step`, `trade` and `mix` for each round, then `conclude`.
    `phalanx.join` drives it the same way, with a `learner` of its own and perhaps no `folder`.
    """

    def __init__(
        self,
        run: Run,
        identity: Identity,
        folder: Path | None,
        hooks: Hooks | None = None,
        learner: Learner | None = None,
    ) -> None:
        self.name, self.config, self.timing = identity.name, run, Timing()
        self._hooks = hooks or Hooks()
        self._journal = Journal(folder, self.name, run.telemetry.tensorboard)
        graph, index, own_process = topology.build(run), run.members.index(self.name), learner is None
        if learner is None:
            task = self._hooks.task(tasks.build(run, self.name))
            learner = algorithms.create(task, run.training, (run.seed, index), run.privacy)
            torch.manual_seed(run.seed << 16 | index)  # The same model everywhere, but each node's own dropout.
        hello = handshake.hello(run, graph, identity, learner)
        self.trainer = Trainer(run, graph, self.name, learner, self.record)
        self._folder = Folder(folder, self.trainer, self.record) if folder else None
        saved = self._folder.resume() if self._folder else None
        if saved and own_process:
            torch.set_rng_state(saved.tensors["random"])
        self._ledger = Ledger(learner, folder and folder / "privacy.json") if isinstance(learner, Private) else None
        self.round = saved.round if saved else 0
        self.mixing_rounds = topology.mixing_rounds(run, graph)
        self.exchange = Exchange(run, graph, identity, hello, self.trainer, saved.round if saved else None, self)
        self.gate = self._hooks.gate
        self._evaluate_every = run.training.evaluate_every or math.ceil(run.rounds / 20)
        self.score = Score()
        self._worker: Worker | None = None

    @property
    def done(self) -> bool:
        return self.round >= self.trainer.node.rounds + self.mixing_rounds

    async def run(self, listen: str | None) -> Result:
        """Train until the last round, or until `exchange.stop()`. `listen` is None for a dial-only node."""
        ending: Ending = "finished"
        goodbye, worker = Goodbye.STOPPING, Worker()
        try:
            try:
                if not self._finished_before():
                    await self.open(listen, worker)
                    frames = await worker.run(self.step)
                    while frames:
                        # One round's mix and the next one's step share a trip to the worker thread.
                        frames = await worker.run(partial(self._mix_and_step, await self.trade(frames)))
                goodbye = Goodbye.FINISHED
            except Stranded as reason:
                ending = "stranded" if self.round < self.config.rounds else "finished"
                self.record(Event(self.round, "stranded", None, str(reason)))
            except Stopped as stopped:
                ending, goodbye = "stopped", stopped.goodbye
            finally:
                await self.exchange.close(goodbye)
            return await worker.run(partial(self.conclude, ending))
        finally:
            worker.close()

    # On the event loop

    async def open(self, listen: str | None, worker: Worker) -> None:
        """Listen, and wait until the run may begin. Work that arrives between rounds goes to `worker`."""
        self._worker = worker
        await self.exchange.open(listen, await worker.run(self.trainer.factory.will))
        if self._folder:
            self._folder.path.mkdir(parents=True, exist_ok=True)
        self._hooks.attach(self)
        await self.exchange.start()
        log.info("training from round %d", self.round)
        self.timing.resume(time.perf_counter())

    def trade(self, frames: Frames) -> Awaitable[Decision]:
        self.exchange.send(self.round, frames)
        # By the time that this runs, the links have begun to write.
        asyncio.get_running_loop().call_soon(self._hooks.phase, self.round, "send")
        return self.exchange.wait()

    def record(self, event: Event) -> None:
        self._journal.event(event)
        self._hooks.event(event)

    def bar(self, peer: str) -> None:
        """Never fill in for `peer`, and erase what is remembered of it."""
        assert self._worker
        self._worker.run(partial(self._bar, peer))

    def inherit(self, peer: str, will: bytes) -> None:
        assert self._worker
        self._worker.run(partial(self.trainer.factory.inherit, peer, will))

    # Off the event loop, one call at a time

    def step(self) -> Frames:
        if self._folder and self.round < self.trainer.node.rounds:
            self._folder.offer(self.round)
        if self._ledger and self.round < self.trainer.node.rounds:
            self._ledger.spend()
        self._hooks.phase(self.round, "step")
        frames = self._hooks.outgoing(self.trainer, self.round, self.trainer.step(self.round, self.exchange.duties))
        self.timing.lap("step", time.perf_counter())
        return frames

    def mix(self, decision: Decision) -> None:
        self.timing.lap("wait", time.perf_counter())
        self._hooks.phase(self.round, "wait")
        rounds, previous = self.trainer.node.rounds, self.round
        last = rounds + self.mixing_rounds - 1
        self.trainer.mix(decision, last=previous >= last)
        self._hooks.phase(self.round, "mix")
        # A jump never skips the last round, in which this node meets the others' final frames.
        self.round = max(previous + 1, min(decision.next_round, last))
        self.timing.lap("mix", time.perf_counter())
        if previous < rounds:
            self.timing.end_round(self.round - previous)
        if self.round < rounds and self.round // self._evaluate_every > previous // self._evaluate_every:
            self._evaluate(PROGRESS_ROWS)
            self.timing.resume(time.perf_counter())

    def conclude(self, ending: Ending) -> Result:
        self.trainer.agents.close()
        self.trainer.replicas.clear()  # Makes room for the copies that are about to be saved.
        round, started = min(self.round, self.trainer.node.rounds), self.exchange.rounds.started
        epsilon = self._ledger.close() if self._ledger and (started or ending != "stopped") else None
        if self._folder and started:
            self._folder.close(round)
        if ending == "stopped":
            return Result(ending, round, epsilon=epsilon)
        result = Result(
            ending,
            round,
            self._evaluate(math.inf),
            results.alone(self.config, self.name),
            self.trainer.node.disagreement,
            epsilon,
            self.timing.rounds_per_second,
            self.timing.longest,
            self.exchange.links.bytes_sent,
        )
        if self._folder and started:
            results.write(self._folder.path, self.config, self.trainer.node, result)
        return result

    def _finished_before(self) -> bool:
        return self.round >= self.config.rounds and bool(
            self._folder and results.finished(self._folder.path, self.round)
        )

    def _mix_and_step(self, decision: Decision) -> Frames:
        self.mix(decision)
        return {} if self.done else self.step()

    def _bar(self, peer: str) -> None:
        self.trainer.factory.bar(peer)
        if self._folder:
            self._folder.save_memory(self.round)

    def _evaluate(self, rows: float) -> Score:
        self.score, values = results.measure(self.trainer.node, min(self.round, self.trainer.node.rounds), rows)
        self._journal.metrics(values | {"seconds": dict(self.timing.phases)})
        self._hooks.metrics(values | {"seconds": dict(self.timing.phases)})
        return self.score
