"""The one driver of a real node, for `phalanx run` and `phalanx.join` alike."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch

from phalanx.daemon import background
from phalanx.daemon.communicator import Communicator
from phalanx.daemon.hooks import Hooks
from phalanx.daemon.monitor import Monitor
from phalanx.daemon.progress import Progress
from phalanx.errors import PhalanxError
from phalanx.learning import generators
from phalanx.learning.algorithms.private import Private
from phalanx.learning.evaluation import PROGRESS_ROWS, Score
from phalanx.learning.learner import Learner
from phalanx.protocol import handshake
from phalanx.protocol.core import Core, Setup
from phalanx.protocol.messages import Goodbye
from phalanx.protocol.work import (
    Apply,
    Chore,
    Decision,
    Encode,
    Ending,
    Event,
    Exclude,
    Fork,
    Inherit,
    Offer,
    Release,
    Step,
)
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.store import lock, results
from phalanx.store.folder import Folder, reseeds
from phalanx.store.ledger import Ledger
from phalanx.store.results import Result
from phalanx.store.telemetry import Journal, Timing
from phalanx.training import same_start
from phalanx.training.feeds import Feeds
from phalanx.training.trainer import Trainer, make_learner
from phalanx.transport.identity import Identity
from phalanx.v1 import peer_pb2 as pb

log = logging.getLogger("phalanx")
T = TypeVar("T")

SYNTHESIS_SECONDS, MOST_SYNTHESIS_SECONDS = 0.15, 3.0
"""A host gives each local step this long for making an agent, and a round at most the second.

Quick rounds would otherwise forget the peer meanwhile.
"""


def hello(run: Run, identity: Identity, initial: Learner, rounds: int = 0) -> pb.Hello:
    own = same_start.describe(initial)
    own.MergeFrom(pb.Hello(rounds=rounds, loop_steps=initial.planned_steps, process=secrets.randbits(64)))
    return handshake.hello(run, topology.build(run), identity.name, identity.certificates, own)


class Node:
    """The thread that calls `open`, then `exchange` while there is a `step`, then `close`, is the node's worker.

    It does all the computing, and the links live on an event loop. Building a node takes the folder's lock and loads
    the task and any checkpoint, and raises PhalanxError if one of them is at fault. Given a `learner`, the caller's
    own loop decides how many steps there are.
    """

    def __init__(
        self,
        run: Run,
        identity: Identity,
        folder: Path | None,
        hooks: Hooks | None = None,
        learner: Learner | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.name, self.config, self.timing, self.score = identity.name, run, Timing(), Score()
        self.step: Step | None = None
        """What the next `exchange` will do. None before `open`, and when the run is over."""
        self.ending: Ending | None = None
        self.rounds = None if learner else run.rounds
        """The rounds for which this site has steps of its own, once that is known."""
        self._hooks, self._loop = hooks or Hooks(), loop or background.loop()
        self._started = False
        self._budget_spent_at: int | None = None
        with ExitStack() as held:
            if folder:
                held.enter_context(lock.occupy(folder))
            self._load(identity, folder, learner)
            self._held = held.pop_all()

    def _load(self, identity: Identity, folder: Path | None, own_loop: Learner | None) -> None:
        run, graph = self.config, topology.build(self.config)
        self._journal = Journal(folder, self.name, run.telemetry.tensorboard)
        learner = own_loop or make_learner(run, self.name, self._hooks.task, reseeds(folder))
        greeting = hello(run, identity, learner, self.rounds or 0)
        self.trainer = Trainer(run, graph, self.name, learner, self.record, ThreadPoolExecutor(1, "synthesis"))
        self.feeds = Feeds(learner.model, learner.flat.size, learner.moment.size)
        self._folder = Folder(folder, self.trainer, self.record) if folder else None
        saved = self._folder.resume() if self._folder else None
        if not own_loop:
            torch.manual_seed(run.seed << 16 | run.members.index(self.name))  # Each node has its own dropout.
            if saved:
                generators.restore(saved.tensors, learner.model.device)
        self._ledger = Ledger(learner, folder and folder / "privacy.json") if isinstance(learner, Private) else None
        for line in self._ledger.statement() if self._ledger else ():
            log.info("%s", line)
        self.round = self._horizon = saved.round if saved else 0
        setup = Setup(
            self.name,
            greeting,
            self.feeds.sizes,
            saved.round if saved else None,
            learner.synchronous,
            lock.departed(folder) if folder else (),
            self.trainer.factory.unfit(),
            self.trainer.factory.will(),
        )
        self.communicator = Communicator(
            run, graph, identity, setup, self._progress(), self.record, folder, self._hooks.overdue, self._hooks.gate
        )
        self.monitor = Monitor(self.communicator, folder) if folder else None

    def run(self, listen: str | None) -> Result:
        """Train until the last round, or until `stop`. `listen` is None for a dial-only node."""
        try:
            if self._folder and self.round >= self.config.rounds and results.finished(self._folder.path, self.config):
                self.ending = Ending("finished", "it had finished before")
            else:
                self.open(listen)
            while self.step:
                self.exchange()
        except BaseException:
            self.abandon()
            raise
        return self.close()

    def open(self, listen: str | None) -> None:
        """Listen, and wait until the run may begin."""
        self._on_loop(self._open(listen))
        self._await_order()
        if self.ending and self.ending.state == "refused":
            raise PhalanxError(self.ending.reason)
        self._started = not self.ending or self.ending.state == "finished"
        if self.step:
            log.info("training from round %d", self.round)
        self.timing.resume(time.perf_counter())

    def exchange(self) -> bool:
        """One round: step, send, wait and mix. False if the run ended instead, and nothing was mixed."""
        step, hooks = self.step, self._hooks
        assert step
        if self._folder and step.round < step.horizon:
            self._folder.offer(step.round)
        if self._ledger and step.trains and not self._ledger.spend(step.local_steps):
            step = step._replace(trains=False)
            self._note_budget_spent(step.round)
        if step.duties and self.config.network.wait == "all":
            self.trainer.agents.await_synthesis(
                min(MOST_SYNTHESIS_SECONDS, SYNTHESIS_SECONDS * self.trainer.learner.steps)
            )
        hooks.phase(step.round, "step")
        halves = hooks.outgoing(self.trainer, self.feeds, self.trainer.step(step))
        parcels = self.feeds.encode(halves, step, self.trainer.codec(step), self.trainer.moments())
        offer = Offer(parcels, self.trainer.factory.unfit(), self.trainer.liars)
        self._loop.call_soon_threadsafe(self._send, step.round, offer, self._progress())
        del offer, parcels  # Its frames are as large as the model.
        self.timing.lap("step", time.perf_counter())
        if (decision := self._await_order()) is None:
            return False
        self.timing.lap("wait", time.perf_counter())
        hooks.phase(step.round, "wait")
        self.feeds.apply(decision.frames)
        self.trainer.mix(step, decision, self.feeds.halves(decision.lags), self.feeds.sent(), self.feeds.moments)
        hooks.phase(step.round, "mix")
        self._follow(decision.next or Ending("finished", "the last round is over"))
        self.timing.lap("mix", time.perf_counter())
        if step.round < step.horizon:
            self.timing.end_round(self.round - step.round)
        if self.rounds and self.round < self._horizon and results.evaluation_due(self.config, step.round, self.round):
            self._evaluate(PROGRESS_ROWS)
            self.timing.resume(time.perf_counter())
        return True

    def run_out_of_steps(self, obstacle: str | None) -> None:
        """The caller's loop has ended, and `obstacle` says why it cannot be gone on with. There is a new `step`."""
        self.rounds = self.round
        self._tell(lambda core: core.out_of_steps(obstacle))
        self._await_order()

    def stop(self, goodbye: Goodbye = Goodbye.STOPPING) -> None:
        """Any thread, or a signal handler, may call it."""
        self._loop.call_soon_threadsafe(self.communicator.stop, goodbye)

    def close(self) -> Result:
        """Say goodbye, save, and let go of the folder. A node that still has a `step` counts as stopped."""
        ending = self.ending.state if self.ending else "stopped"
        # Being left alone in the mixing-only rounds costs no step.
        finished = ending == "finished" or (ending == "stranded" and self.round >= (self.rounds or math.inf))
        state = "failed"
        try:
            self._disconnect(finished)
            result = self._conclude("finished" if finished else "stranded" if ending == "stranded" else "stopped")
            state = result.state
        finally:
            self._release(state)
        return result

    def abandon(self) -> None:
        """End after an error, and save nothing: the model may be halfway through a step."""
        try:
            self._disconnect(finished=False)
        finally:
            self._release("failed")

    def record(self, event: Event) -> None:
        self._journal.event(event)
        self._hooks.event(event)

    # On the event loop

    async def _open(self, listen: str | None) -> None:
        await self.communicator.open(listen)
        if self.monitor:
            self.monitor.start()
        self._hooks.attach(self.communicator)

    def _send(self, round: int, offer: Offer, progress: Progress) -> None:
        self.communicator.offer(offer, progress)
        self._loop.call_soon(self._hooks.phase, round, "send")  # By then the links have begun to write.

    # On the worker

    def _await_order(self) -> Decision | None:
        """Do chores until there is a Decision to return, or a Step or an Ending to follow."""
        while True:
            match order := self.communicator.orders.get():
                case Decision():
                    return order
                case Step() | Ending():
                    self._follow(order)
                    return None
                case Exception():
                    raise order
                case _:
                    self._do(order)

    def _follow(self, order: Step | Ending) -> None:
        if isinstance(order, Step):
            self.step, self.round, self._horizon = order, order.round, order.horizon
        else:
            self.step, self.ending = None, order
            if order.state == "finished":
                self.round = self._horizon = max(min(self.round + 1, self._horizon), self.rounds or 0)

    def _note_budget_spent(self, round: int) -> None:
        if self._budget_spent_at is None:
            self._budget_spent_at = round
            reason = "another step would exceed privacy.epsilon, so it only mixes, and the model may forget its data"
            self.record(Event(round, "budget-spent", None, reason))

    def _do(self, chore: Chore) -> None:
        match chore:
            case Apply(frames):
                self.feeds.apply(frames)
                self._tell(Core.applied)
            case Encode() if parcel := self.feeds.encode_for(chore):
                self._tell(lambda core: core.supply(chore, parcel))
            case Fork():
                self.feeds.fork(chore)
            case Release(member):
                self.feeds.release(member)
            case Exclude(peer):
                self.trainer.factory.exclude(peer)
                if self._folder:
                    self._folder.save_memory(self.round)
            case Inherit(peer, will):
                self.trainer.factory.inherit(peer, will)

    def _tell(self, news: Callable[[Core], object]) -> None:
        self._loop.call_soon_threadsafe(self.communicator.tell, news)

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def _disconnect(self, finished: bool) -> None:
        self.step = None
        self.trainer.agents.close()
        self._on_loop(self.communicator.close(finished))

    def _release(self, state: str) -> None:
        with self._held:
            if self.monitor:
                self._on_loop(self.monitor.close(state, self._progress()))

    def _conclude(self, state: results.State) -> Result:
        while not self.communicator.orders.empty():
            if isinstance(order := self.communicator.orders.get(), Exclude):
                self._do(order)  # A member that left at the last moment is erased all the same.
        self.feeds.replicas.clear()  # Makes room for the copies that are about to be saved.
        round = min(self.round, self.rounds or self.round)
        epsilon = self._ledger.close() if self._ledger and (self._started or state != "stopped") else None
        if self._folder and self._started:
            self._folder.close(min(self.round, self._horizon))
        if state == "stopped":
            return Result(state, round, epsilon=epsilon)
        result = Result(
            state,
            round,
            self._evaluate(math.inf),
            results.alone(self.config, self.name),
            self.trainer.node.disagreement,
            epsilon,
            self.timing.rounds_per_second,
            self.timing.longest,
            self.communicator.links.bytes_sent,
            self._budget_spent_at,
        )
        if self._folder and self._started:
            results.write(self._folder.path, self.config, self.trainer.node, result)
        return result

    def _evaluate(self, rows: float) -> Score:
        self.score, values = results.measure(self.trainer.node, min(self.round, self._horizon), rows)
        self._journal.metrics(values | {"seconds": dict(self.timing.phases)})
        self._hooks.metrics(values | {"seconds": dict(self.timing.phases)})
        return self.score

    def _progress(self) -> Progress:
        node = self.trainer.node
        return Progress(
            min(self.round, self._horizon),
            self.score,
            self.timing.rounds_per_second,
            dict(self.timing.phases),
            dict(node.say),
            dict(node.tally),
            frozenset(node.distrusted),
            frozenset(self.trainer.agents.running),
        )
