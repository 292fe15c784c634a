"""The virtual agents that a node hosts, from synthesis to retirement. No failure of theirs harms the host."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager

from torch import Tensor

from phalanx.fillin.evidence import Unfit
from phalanx.learning.learner import Learner
from phalanx.protocol.work import Decision, Event, Step
from phalanx.training.agent_factory import AgentFactory
from phalanx.training.participant import Participant


class Agents:
    def __init__(
        self,
        factory: AgentFactory,
        seat: Callable[[str, Learner], Participant],
        synthesis: Executor,
        record: Callable[[Event], None],
    ) -> None:
        self.running: dict[str, Participant] = {}
        self._factory, self._seat, self._synthesis, self._record = factory, seat, synthesis, record
        self._pending: dict[str, Future[Learner]] = {}
        self._duties: frozenset[str] = frozenset()

    @property
    def peers(self) -> frozenset[str]:
        """Those whose agents run or are being made."""
        return frozenset((*self.running, *self._pending))

    def step(self, step: Step) -> dict[str, Tensor]:
        """Follow the step's duties, and return the half-steps of the agents that run. Never waits for synthesis."""
        if not (step.duties or self._duties):
            return {}
        if step.duties != self._duties:
            self._take_on(step)
        for peer in [peer for peer, pending in self._pending.items() if pending.done()]:
            with self._guarded(step.round, peer):
                self.running[peer] = self._seat(peer, self._factory.wake(self._pending.pop(peer).result()))
                self._record(Event(step.round, "agent-started", peer, f"by the {self._factory.method} method"))
        for peer, agent in list(self.running.items()):
            with self._guarded(step.round, peer):
                agent.step(step._replace(trains=step.round < step.horizon))
        return {peer: agent.learner.half for peer, agent in self.running.items()}

    def mix(
        self,
        step: Step,
        decision: Decision,
        halves: Mapping[str, Tensor],
        sent: Mapping[str, Tensor],
        moments: Mapping[str, bytes],
    ) -> None:
        for peer, agent in list(self.running.items()):
            with self._guarded(step.round, peer):
                agent.mix(step._replace(trains=step.round < step.horizon), decision, halves, sent.get(peer), moments)

    def await_synthesis(self, seconds: float) -> None:
        if self._pending:
            wait(self._pending.values(), seconds)

    def close(self) -> None:
        self._synthesis.shutdown(wait=False, cancel_futures=True)

    def _take_on(self, step: Step) -> None:
        for peer in sorted(self._duties - step.duties):
            if pending := self._pending.pop(peer, None):
                pending.cancel()
            if self.running.pop(peer, None):
                self._record(Event(step.round, "agent-retired", peer, "the peer is back, or another host comes first"))
        for peer in sorted(step.duties - self._duties):
            with self._guarded(step.round, peer):
                self._pending[peer] = self._synthesis.submit(self._factory.prepare(peer))
        self._duties = step.duties

    @contextmanager
    def _guarded(self, round: int, peer: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # An agent runs the user's code, on copies and inputs that it was not written for.
            self.running.pop(peer, None)
            reason = str(error) if isinstance(error, Unfit) else f"{type(error).__name__}: {error}".splitlines()[0]
            self._record(Event(round, "no-agent", peer, reason[:200]))
