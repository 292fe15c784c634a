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
from phalanx.daemon.finale import Finale
from phalanx.daemon.hooks import Hooks
from phalanx.daemon.logbook import Logbook
from phalanx.daemon.monitor import Monitor
from phalanx.daemon.progress import Progress
from phalanx.errors import PhalanxError
from phalanx.learning import generators
from phalanx.learning.algorithms.private import Private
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
    Lend,
    Offer,
    Release,
    Step,
    Turn,
)
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.store import lock, scores, verdict
from phalanx.store.folder import Folder, reseeds
from phalanx.store.ledger import Ledger
from phalanx.store.results import Result
from phalanx.store.signing import Keyring
from phalanx.training import same_start
from phalanx.training.codec import Layout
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


def hello(run: Run, identity: Identity, initial: Learner) -> pb.Hello:
    own = same_start.describe(initial)
    own.loop_steps, own.process = initial.planned_steps, secrets.randbits(64)
    if not initial.own_loop:
        own.rounds, own.counts_steps = run.length, bool(run.steps)
    return handshake.hello(run, topology.build(run), identity.name, identity.certificates, own)


class Node:
    """The thread that calls `open`, then `exchange` while there is a `step`, then `close`, is the node's worker.

    It does all the computing, and the links live on an event loop. Building a node takes the folder's lock and loads
    the task and any checkpoint, and raises PhalanxError if one of them is at fault. Given a `learner`, the caller's
    own loop decides how many steps there are. Given another site's model as `copy`, `run` takes that and trains none.
    """

    def __init__(
        self,
        run: Run,
        identity: Identity,
        folder: Path | None,
        hooks: Hooks | None = None,
        learner: Learner | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
        copy: Path | None = None,
    ) -> None:
        self.name, self.config = identity.name, run
        self.step: Step | None = None
        """What the next `exchange` will do. None before `open`, and when the run is over."""
        self.ending: Ending | None = None
        self._hooks, self._loop, self._copy = hooks or Hooks(), loop or background.loop(), copy
        self._connected = False
        with ExitStack() as held:
            if folder:
                held.enter_context(lock.occupy(folder))
            self._load(identity, folder, learner)
            self._held = held.pop_all()

    def _load(self, identity: Identity, folder: Path | None, own_loop: Learner | None) -> None:
        run = self.config
        self.logbook = logbook = Logbook(run, self.name, folder, self._hooks, own_loop is not None)
        learner = own_loop or make_learner(run, self.name, self._hooks.task, reseeds(folder))
        self.config = run = self._hooks.weigh(run, learner.task)
        graph, greeting = topology.build(run), hello(run, identity, learner)
        self.trainer = Trainer(run, graph, self.name, learner, logbook.record, ThreadPoolExecutor(1, "synthesis"))
        self.feeds = Feeds(self.trainer.initial, Layout.of(learner.flat), learner.moment.size, learner.model.device)
        self._folder = Folder(folder, self.trainer, logbook.record) if folder else None
        saved = self._folder.resume() if self._folder else None
        if not own_loop:
            torch.manual_seed(run.seed << 16 | run.members.index(self.name))  # Each node has its own dropout.
            if saved:
                generators.restore(saved.tensors, learner.model.device)
        self._ledger = Ledger(learner, folder and folder / "privacy.json") if isinstance(learner, Private) else None
        for line in self._ledger.statement() if self._ledger else ():
            log.info("%s", line)
        if saved:
            logbook.resume(saved.round, saved.values.get("steps", learner.position))
        self._keys = Keyring({name: identity.certificates[name] for name in run.members}, identity.key)
        self._finale = Finale(self.trainer, logbook, self._keys, self._folder, self._ledger, self._hooks, self._tell)
        setup = Setup(
            self.name,
            greeting,
            self.feeds.sizes,
            self._keys,
            saved.round if saved else None,
            learner.synchronous,
            lock.departed(folder) if folder else (),
            self.trainer.factory.unfit(),
            self.trainer.factory.will(),
            len(learner.model),
            logbook.position,
            self._finale.file_bytes,
        )
        self.communicator = Communicator(
            run,
            graph,
            identity,
            setup,
            logbook.progress(self.trainer),
            logbook.record,
            folder,
            self._hooks.overdue,
            self._hooks.gate,
        )
        self.monitor = Monitor(self.communicator, folder) if folder else None

    @property
    def round(self) -> int:
        return self.logbook.round

    def run(self, listen: str | None) -> Result:
        """Train until the last round, or until `stop`. `listen` is None for a dial-only node."""
        try:
            if not (result := self._finale.earlier_result(self._copy)):
                self.open(listen)
            while self.step:
                self.exchange()
        except BaseException:
            self.abandon()
            raise
        return self._leave_with(lambda: self._stay_again(result, listen) if result else self._conclude())

    def open(self, listen: str | None) -> None:
        """Listen, and wait until the run may begin."""
        self._on_loop(self._open(listen))
        self._await_decision()
        if self.ending and self.ending.state == "refused":
            raise PhalanxError(self.ending.reason)
        if not self.ending or self.ending.state == "finished":
            log.info("training from round %d", self.round)
            self.logbook.begin()

    def exchange(self) -> bool:
        """One round: step, send, wait and mix. False if the run ended instead, and nothing was mixed."""
        assert self.step
        step, logbook = self._prepare(self.step), self.logbook
        self._hooks.phase(step.round, "step")
        self._loop.call_soon_threadsafe(self._send, step.round, self._take(step), logbook.progress(self.trainer))
        logbook.timing.lap("step", time.perf_counter())
        # The model stays as it is until the mix, so evaluating it now costs no time on a slow link.
        logbook.evaluate_if_due(self.trainer)
        if (decision := self._await_decision()) is None:
            return False
        logbook.timing.lap("wait", time.perf_counter())
        self._hooks.phase(step.round, "wait")
        self.feeds.apply(decision.frames)
        self.trainer.mix(step, decision, self.feeds.halves(decision.lags), self.feeds.sent(), self.feeds.moments)
        self._hooks.phase(step.round, "mix")
        self._follow(decision.next or Ending("finished", "the last round is over"))
        logbook.end_round(step)
        return True

    def run_out_of_steps(self, obstacle: str | None) -> None:
        """The caller's loop has ended, and `obstacle` says why it cannot be gone on with. There is a new `step`."""
        self.logbook.length = self.round
        self._tell(lambda core: core.out_of_steps(obstacle))
        self._await_decision()

    def stop(self, goodbye: Goodbye = Goodbye.STOPPING) -> None:
        """Any thread, or a signal handler, may call it."""
        self._loop.call_soon_threadsafe(self.communicator.stop, goodbye)

    def close(self) -> Result:
        """End the run with the others, save, and let go of the folder. A node that still has a `step` has stopped."""
        return self._leave_with(self._conclude)

    def abandon(self) -> None:
        """End after an error, and save nothing: the model may be halfway through a step."""
        with self._held:
            try:
                self._disconnect(finished=False)
            finally:
                if self.monitor:
                    self._on_loop(self.monitor.close(self.logbook.progress(self.trainer)))

    # On the event loop

    async def _open(self, listen: str | None) -> None:
        self._connected = True
        await self.communicator.open(listen)
        if self.monitor:
            self.monitor.start()
        self._hooks.attach(self.communicator)

    def _send(self, round: int, offer: Offer, progress: Progress) -> None:
        self.communicator.offer(offer, progress)
        self._loop.call_soon(self._hooks.phase, round, "send")  # By then the links have begun to write.

    # On the worker

    def _prepare(self, step: Step) -> Step:
        """Do what must come before a step. Returns it as the privacy budget allows it."""
        if self._folder and step.round < step.horizon:
            self._folder.offer(step.round, self.logbook.position)
        if step.duties and self.config.network.wait == "all":
            self.trainer.agents.await_synthesis(
                min(MOST_SYNTHESIS_SECONDS, SYNTHESIS_SECONDS * (step.local_steps or self.trainer.learner.steps))
            )
        if self._ledger and step.trains and not self._ledger.spend(step.local_steps):
            self._note_budget_spent(step.round)
            return step._replace(trains=False)
        return step

    def _take(self, step: Step) -> Offer:
        self._hooks.begin(step)
        trainer, began = self.trainer, time.perf_counter()
        halves = self._hooks.outgoing(trainer, self.feeds, trainer.step(step))
        stepped = time.perf_counter()
        parcels = self.feeds.encode(halves, step, trainer.codec(step), trainer.moments())
        work = time.perf_counter() - stepped + self.logbook.timing.last["mix"]
        seconds = (stepped - began) / (step.local_steps or 1)
        unfit, diverged = trainer.factory.unfit(), trainer.guard.diverged
        return Offer(parcels, unfit, trainer.liars, seconds, work, diverged, trainer.agents.peers)

    def _note_budget_spent(self, round: int) -> None:
        if self.logbook.budget_spent_at is None:
            self.logbook.budget_spent_at = round
            reason = "another step would exceed privacy.epsilon, so it only mixes, and the model may forget its data"
            self.logbook.record(Event(round, "budget-spent", None, reason))

    def _await_order(self) -> Turn:
        """Do chores until there is something else."""
        while True:
            if isinstance(order := self.communicator.orders.get(), Exception):
                raise order
            if not isinstance(order, Chore):
                return order
            self._do(order)

    def _await_decision(self) -> Decision | None:
        """None if there was a Step or an Ending to follow instead."""
        if isinstance(order := self._await_order(), Decision):
            return order
        assert isinstance(order, Step | Ending)
        self._follow(order)
        return None

    def _follow(self, order: Step | Ending) -> None:
        if isinstance(order, Step):
            self.step = order
            self.logbook.follow(order)
        else:
            self.step, self.ending = None, order
            if order.state == "finished":
                self.logbook.finish()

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
            case Lend():
                self._finale.lend(chore)

    def _tell(self, news: Callable[[Core], object]) -> None:
        self._loop.call_soon_threadsafe(self.communicator.tell, news)

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    # The end

    def _leave_with(self, conclude: Callable[[], Result]) -> Result:
        try:
            return conclude()
        finally:
            self.abandon()

    def _disconnect(self, finished: bool) -> None:
        self.step = None
        self.trainer.agents.close()
        if self._connected:
            self._connected = False
            self._on_loop(self.communicator.close(finished))

    def _conclude(self) -> Result:
        logbook, finale = self.logbook, self._finale
        state = self.ending.state if self.ending and self.ending.state != "refused" else "stopped"
        # Being left alone in the mixing-only rounds costs no step.
        trained = state == "finished" or (state == "stranded" and logbook.done >= (logbook.length or math.inf))
        if state == "diverged":
            finale.failure = verdict.ALL_DIVERGED
        elif state != "stopped":
            self.feeds.replicas.clear()  # Makes room for the copies that are about to be made.
            if not finale.close(trained, self._await_order):
                state = "stopped"
            elif trained or finale.receipt:
                state = "finished"
        if not (stays := self._hooks.stays and finale.receipt):
            self._disconnect(state == "finished")
            while not self.communicator.orders.empty():
                if isinstance(order := self.communicator.orders.get(), Exclude):
                    self._do(order)  # A member that left at the last moment is erased all the same.
        result = self._announce(finale.save(state, self.communicator.links.bytes_sent))
        while stays and not finale.stopped:
            finale.stopped = isinstance(self._await_order(), Ending)
        return result

    def _announce(self, result: Result) -> Result:
        if self.monitor:
            self.monitor.conclude(result)
        self._hooks.concluded(result)
        return result

    def _stay_again(self, result: Result, listen: str | None) -> Result:
        self._announce(result)
        if self._hooks.stays:
            self.communicator.core.stay(*self._finale.stored(), scores.told(self.config, result.score))
            self._on_loop(self._open(listen))
            self._await_order()
        return result
