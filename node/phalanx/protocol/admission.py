"""Which members may have a link."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from phalanx.protocol import handshake
from phalanx.v1 import peer_pb2 as pb

RELINK_SECONDS, MAX_BACKOFF_SECONDS = 0.1, 60.0
REFUSED_SECONDS = 3.0
"""A node that every neighbour refuses keeps trying this long, so that they too get to see what is wrong."""


class ShutOut(NamedTuple):
    for_good: bool
    causes: str


class Admission:
    def __init__(self, name: str, hello: pb.Hello, record: Callable[[str, str | None, str], None]) -> None:
        self.refusals: dict[str, str] = {}
        """Why each member that answers cannot have a link."""
        self.loop_steps: dict[str, int] = {}
        """The steps that each member's own loop plans."""
        self._name, self._hello, self._record = name, hello, record
        self._processes: dict[str, int] = {}
        self._rivals: dict[str, int] = {}
        self._rounds: dict[str, int] = {}
        self._backoff: dict[str, float] = {}
        self._violations: Counter[str] = Counter()
        self._refused_since = math.inf

    def answer(self, member: str, theirs: pb.Hello, linked: bool) -> pb.Hello:
        """The hello for a member that calls. `linked` says whether it has a link on which it is being heard."""
        if theirs.probe or not linked or theirs.process == self._processes[member]:
            return self._hello
        if self._rivals.get(member) != theirs.process:
            self._rivals[member] = theirs.process
            self._record("refused", member, "a second process is running under its name; the first keeps the link")
        answer = pb.Hello(name_taken=True)
        answer.MergeFrom(self._hello)
        return answer

    def objection(self, theirs: pb.Hello) -> str | None:
        if theirs.name_taken:
            return f"another process is already running as {self._name}; stop one of the two"
        return handshake.mismatch(self._hello, theirs)

    def refuse(self, member: str, reason: str) -> None:
        if member not in self.refusals:
            self._record("refused", member, reason)
        self.refusals[member] = reason

    def shut_out(self, neighbours: Collection[str], now: float) -> ShutOut | None:
        """None unless every one of them is refused."""
        if not neighbours or not self.refusals.keys() >= set(neighbours):
            self._refused_since = math.inf
            return None
        self._refused_since = min(self._refused_since, now)
        causes = "; ".join(f"{member}: {reason}" for member, reason in self.refusals.items())
        return ShutOut(now - self._refused_since >= REFUSED_SECONDS, causes)

    def note_link(self, member: str, theirs: pb.Hello, now: float) -> None:
        self.refusals.pop(member, None)
        self._processes[member], self._backoff[member] = theirs.process, now + RELINK_SECONDS
        self.loop_steps[member] = theirs.loop_steps
        ours = self._hello.rounds
        if ours and theirs.rounds not in (0, self._rounds.get(member, ours)):
            self._rounds[member] = theirs.rounds
            unit = "steps" if theirs.counts_steps else "rounds"
            self._record("other-rounds", member, f"its run file has {theirs.rounds} {unit}, and ours has {ours}")

    def note_violation(self, member: str, now: float) -> None:
        self._backoff[member] = now + min(MAX_BACKOFF_SECONDS, 2 ** self._violations[member])
        self._violations[member] += 1

    def backing_off(self, member: str, now: float) -> bool:
        return member in self._backoff and now < self._backoff[member]
