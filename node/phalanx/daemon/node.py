"""One node's life: resume, wait for the others, run the rounds, and leave a model."""

import asyncio
import logging
import math
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from phalanx import checkpoint, storage, tasks, topology
from phalanx.config import Run
from phalanx.daemon.exchange import Exchange, Stopped, Stranded
from phalanx.daemon.hooks import Hooks
from phalanx.daemon.saver import Saver
from phalanx.daemon.trainer import Trainer
from phalanx.daemon.worker import Worker
from phalanx.errors import PhalanxError
from phalanx.learning.evaluation import Score, evaluate
from phalanx.learning.learner import Learner
from phalanx.protocol.messages import Decision, Event, Goodbye
from phalanx.telemetry import Journal, Timing
from phalanx.transport import handshake
from phalanx.transport.feed import Feed, Packed
from phalanx.transport.identity import Identity

log = logging.getLogger("phalanx")

PROGRESS_ROWS = 2000
"""Evaluations before the last use about this many test rows."""


@dataclass(frozen=True)
class Result:
    """What result.json holds. A node is "stranded" when it ended early for want of neighbours."""

    state: Literal["finished", "stranded", "stopped"]
    round: int
    score: Score
    rounds_per_second: float | None
    longest_round_seconds: float | None


class Node:
    """Building one loads the task and any checkpoint, and raises PhalanxError if either is at fault."""

    def __init__(self, run: Run, identity: Identity, folder: Path, hooks: Hooks | None = None) -> None:
        self.name = identity.name
        self.timing = Timing()
        self._run, self._folder, self._hooks = run, folder, hooks or Hooks()
        self._journal = Journal(folder, self.name)
        graph, index = topology.build(run), run.members.index(self.name)
        learner = Learner(tasks.build(run, self.name), run.training, (run.seed, index))
        torch.manual_seed(run.seed << 16 | index)  # The same model everywhere, but each node's own dropout.
        hello = handshake.hello(run, graph, identity, learner.flat)
        self.trainer = Trainer(run, graph, self.name, learner, self._record)

        self._owner = {"name": run.name, "seed": run.seed, "layout": hello.layout, "node": self.name}
        store = checkpoint.Store(folder / "checkpoints", self._owner)
        self._saver = Saver(store, run.checkpoint.every, self._record)
        resume_at = self._resume(store)
        self.round = resume_at or 0
        self.exchange = Exchange(
            run, graph, identity, hello, len(learner.model), resume_at, self._record, self._hooks.gate
        )
        self._evaluate_every = run.training.evaluate_every or math.ceil(run.rounds / 10)
        self._round_began = 0.0

    async def run(self, listen: str | None) -> Result:
        """Train until the last round, or until `exchange.stop()`. `listen` is None for a dial-only node."""
        worker, goodbye = Worker(), Goodbye.STOPPING
        state: Literal["finished", "stranded", "stopped"] = "finished"
        try:
            if self.round < self._run.rounds:
                await self.exchange.open(listen)
                self._folder.mkdir(parents=True, exist_ok=True)
                self._hooks.attach(self)
                await self.exchange.start()
                await self._train(worker)
            goodbye = Goodbye.FINISHED
        except Stranded as reason:
            state = "stranded"
            self._record(Event(self.round, "stranded", None, str(reason)))
        except Stopped:
            state = "stopped"
        except BaseException:
            worker.close()
            raise
        finally:
            await self.exchange.close(goodbye)
        try:
            return await worker.run(partial(self._conclude, state))
        finally:
            worker.close()

    async def _train(self, worker: Worker) -> None:
        log.info("training from round %d", self.round)
        loop, hooks = asyncio.get_running_loop(), self._hooks
        self._round_began = time.perf_counter()
        frames = await worker.run(self._step)
        while frames:
            self.exchange.send(self.round, frames)
            loop.call_soon(hooks.phase, self.round, "send")  # By then the links have begun to write.
            decision = await self.exchange.wait()
            hooks.phase(self.round, "wait")
            frames = await worker.run(partial(self._mix_and_step, decision))

    # On the worker thread. One round's mix and the next one's step share a trip there.

    def _mix_and_step(self, decision: Decision) -> dict[Feed, Packed]:
        self._hooks.phase(self.round, "mix")
        self.trainer.mix(decision)
        last, previous = self._run.rounds, self.round
        # A jump never skips the last round, in which this node's data and the others' final frames meet.
        self.round = max(previous + 1, min(decision.next_round, last - 1))
        self.timing.add(time.perf_counter() - self._round_began, self.round - previous)
        if self.round >= last:
            return {}
        if self.round // self._evaluate_every > previous // self._evaluate_every:
            self._evaluate(PROGRESS_ROWS)
        self._round_began = time.perf_counter()
        return self._step()

    def _step(self) -> dict[Feed, Packed]:
        self._saver.offer(self.round, self.trainer.state)
        self._hooks.phase(self.round, "step")
        return self.trainer.step(self.round)

    def _evaluate(self, rows: float) -> Score:
        learner = self.trainer.learner
        score = evaluate(learner, rows)
        train_loss = learner.loss if math.isfinite(learner.loss) else None
        values = {"round": self.round, "train_loss": train_loss, "loss": score.loss, "accuracy": score.accuracy}
        self._journal.metrics(values)
        self._hooks.metrics(values)
        figures = (
            f"{key.replace('_', ' ')} {value:.4g}" for key, value in list(values.items())[1:] if value is not None
        )
        log.info("round %d of %d: %s", self.round, self._run.rounds, ", ".join(figures))
        return score

    def _conclude(self, state: Literal["finished", "stranded", "stopped"]) -> Result:
        if self.exchange.rounds.started:
            self._saver.save(self.round, self.trainer.state)
        if state == "stopped":
            return Result(state, self.round, Score(), self.timing.rounds_per_second, self.timing.longest)
        metadata = {key: str(value) for key, value in {**self._owner, "round": self.round}.items()}
        checkpoint.write_tensors(self._folder / "model.safetensors", self.trainer.learner.flat.state(), metadata)
        result = Result(state, self.round, self._evaluate(math.inf), self.timing.rounds_per_second, self.timing.longest)
        if self.timing.ran or not (self._folder / "result.json").exists():
            storage.write_json(self._folder / "result.json", asdict(result))
        return result

    def _resume(self, store: checkpoint.Store) -> int | None:
        saved = store.load(lambda damage: self._record(Event(0, "checkpoint-damaged", None, damage)))
        if saved is None:
            if (self._folder / "model.safetensors").exists():
                raise PhalanxError(f"{self._folder} holds an earlier run's model; choose another --out")
            return None
        self.trainer.restore(saved)
        self._record(
            Event(saved.round, "resumed", None, f"from a checkpoint, at round {saved.round} of {self._run.rounds}")
        )
        return saved.round

    def _record(self, event: Event) -> None:
        self._journal.event(event)
        self._hooks.event(event)
