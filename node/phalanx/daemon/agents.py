"""The virtual agents that this node hosts, from synthesis to retirement. For the worker thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from phalanx.fillin.evidence import Unfit
from phalanx.learning.learner import Learner
from phalanx.protocol.messages import Event
from phalanx.training.agent_factory import AgentFactory


class Agents:
    def __init__(self, factory: AgentFactory, method: str, record: Callable[[Event], None]) -> None:
        self.running: dict[str, Learner] = {}
        self._factory, self._method, self._record = factory, method, record
        self._thread = ThreadPoolExecutor(1, "synthesis")
        self._pending: dict[str, Future[Learner]] = {}
        self._duties: frozenset[str] = frozenset()

    @property
    def busy(self) -> bool:
        return bool(self._duties)

    def tend(self, round: int, duties: frozenset[str]) -> None:
        """Follow `duties`, the lost peers to stand in for. Never waits for synthesis."""
        if duties != self._duties:
            for peer in sorted(self._duties - duties):
                if pending := self._pending.pop(peer, None):
                    pending.cancel()
                if self.running.pop(peer, None):
                    self._record(Event(round, "agent-retired", peer, "the peer is back, or another host comes first"))
            for peer in sorted(duties - self._duties):
                try:
                    self._pending[peer] = self._thread.submit(self._factory.prepare(peer))
                except Unfit as reason:
                    self._record(Event(round, "no-agent", peer, str(reason)))
            self._duties = duties
        for peer in [peer for peer, pending in self._pending.items() if pending.done()]:
            try:
                self.running[peer] = self._factory.wake(self._pending.pop(peer).result())
                self._record(Event(round, "agent-started", peer, f"by the {self._method} method"))
            except Unfit as reason:
                self._record(Event(round, "no-agent", peer, str(reason)))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
