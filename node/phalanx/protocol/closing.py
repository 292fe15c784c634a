"""The end of a run: the sites vote until they hold one model, sign its file, and tell each other their scores.

Only hashes and signatures travel, unless a site lacks the model that the others have chosen.
"""

from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from phalanx.protocol import ballots, pace
from phalanx.protocol.barrier import Barrier
from phalanx.protocol.board import Board, Entry
from phalanx.protocol.company import Company
from phalanx.protocol.connections import Connections
from phalanx.protocol.handover import Handover
from phalanx.protocol.membership import State
from phalanx.protocol.messages import Goodbye, Want
from phalanx.protocol.setup import Setup
from phalanx.protocol.statements import FINAL, Scores, Seal, Signed, Vote
from phalanx.protocol.work import Holding, Inspect, Order, Over, Sealed, Settle, Work
from phalanx.run.config import Run
from phalanx.run.limits import MAX_AGE
from phalanx.run.topology import Topology

T = TypeVar("T")
Waiting = Generator[None, None, T]
"""A part of the closing. It yields whenever it must wait, and is resumed after any news and on every tick."""

FETCH_DEADLINES = 10
"""A whole model is up to 32 frames, and a deadline at least four. This is for each hop that it may have to make."""
SCORE_SECONDS, SCORE_FACTOR = 60.0, 20
"""Scores are waited for this long, and this many times as long as the site's own evaluation took."""


class Closing:
    """Until `begin`, it only keeps and passes on what others say. Times are those of the core's clock."""

    def __init__(
        self, run: Run, graph: Topology, setup: Setup, barrier: Barrier, links: Connections, work: Callable[[], Work]
    ) -> None:
        self.board = Board(setup.name, f"{run.name}/{run.seed}", setup.hello.process, setup.signer, links)
        self.handover = Handover(links, setup.file_bytes, self._order)
        self.company = Company(graph, barrier, self.board, links, lambda names: work().dial.extend(names))
        self.awaited: list[str] = []
        self._name, self._members, self._run_file = setup.name, run.members, run.digest
        self._barrier, self._links, self._work = barrier, links, work
        self._hops, self._patience = max(1, graph.diameter), run.network.patience
        self._liars = max(graph.liars(name) for name in self._members)
        self._script: Iterator[None] | None = None
        self._now, self._answer = 0.0, list[bool]()
        self._held: set[str] = set()
        self._ignored: set[str] = set()
        """The members that have let a wait run out, or offered a model that is not close to this site's."""

    @property
    def begun(self) -> bool:
        return self._script is not None

    @property
    def missed(self) -> bool:
        """Whether others have already finished this very run."""
        seals = (entry.statement.body for entry in self._better().values())
        return any(isinstance(seal, Seal) and seal.run_file == self._run_file for seal in seals)

    def begin(self, own: Holding | None) -> None:
        """`own` is None if this site did not train to the end. It can then only take what others have signed."""
        self._script = self._close(own)
        self._links.broadcast(Goodbye.FINISHED)

    def serve(self, file: tuple[str, bytes] | None, seals: list[Signed], scores: Scores) -> None:
        """For a site that had finished before it started: hand the model to any member that missed the end."""
        self._script, self.handover.file = iter(()), file
        for signed in seals:
            self.board.restore(signed)
        self.board.post(Vote(number=FINAL))
        self.board.post(scores)
        if len(seals) < len(self._members):
            self.company.widen(self._now)

    def poll(self, now: float) -> None:
        self._now = now
        if self._script:
            next(self._script, None)

    # The worker's answers

    def inspected(self, accepted: bool) -> None:
        self._answer.append(accepted)

    def seal(self, seal: Seal, file: bytes) -> None:
        self.handover.file = seal.model, file
        self.board.post(seal)

    # The steps

    def _close(self, own: Holding | None) -> Waiting[None]:
        board = self.board
        self.company.review(self._now)
        vote = (yield from self._vote(own)) if own else None
        board.post(vote.model_copy(update={"number": FINAL}) if vote else Vote(number=FINAL))
        if vote and vote.model:
            self._order(Settle(vote.model, frozenset(vote.extras)))
            yield from self._until(lambda: bool(self.handover.file))
        yield from self._gather(self._owes_seal, lambda _: self._fetch_seconds)
        if better := self._better():
            yield from self._take_file(better)
        file = self.handover.file
        signers = board.seals().get(file[0], {}) if file else {}
        self._order(Sealed(file and file[1], [entry.signed for entry in signers.values()]))
        began = self._now
        yield from self._until(lambda: bool(board.said(self._name, Scores)))
        seconds = min(self._patience, SCORE_SECONDS + SCORE_FACTOR * (self._now - began))
        yield from self._gather(lambda site: self._heeded(site) and not board.said(site, Scores), lambda _: seconds)
        if len(signers) < len(self._members):
            self.company.widen(self._now)
        self._order(
            Over({site: scores for site in signers.keys() - board.two_faced if (scores := board.said(site, Scores))})
        )

    def _vote(self, own: Holding) -> Waiting[Vote | None]:
        """None if the others have signed a model meanwhile."""
        vote, self._held = Vote(number=0, model=own.model, extras=sorted(own.extras)), {own.model}
        for number in range(ballots.most_ballots(self._liars)):
            self.board.post(vote)
            votes = yield from self._ballot(vote)
            # The first ballot shows which extras all have, and the second that all have seen the same.
            if number and all((each.model, each.extras) == (vote.model, vote.extras) for each in votes.values()):
                break
            if number >= ballots.REIGN:
                # A liar that stands between two sites can tell each its own story, until they hear each other.
                self.company.widen(self._now)
                yield from self._until(lambda: not self.company.calling(self._now))
                votes = yield from self._ballot(vote)
            model = yield from self._choose(votes, number, own)
            if self._better():
                return None
            extras = {site: frozenset(each.extras) for site, each in votes.items()}
            chosen = ballots.preferences(self._name, extras, self._members, number)[:1] if number else extras.values()
            vote = Vote(number=number + 1, model=model, extras=sorted(own.extras.intersection(*chosen)))
        return vote

    def _ballot(self, own: Vote) -> Waiting[dict[str, Vote]]:
        board, number = self.board, own.number

        def seconds(site: str) -> float:
            if (before := board.vote(site, number - 1)) and before.model != own.model:
                return self._fetch_seconds
            member, deadline = self._barrier.membership.members.get(site), self._barrier.deadline.seconds * self._hops
            if before or not member or member.state is State.FINISHED or member.status.waiting:
                return pace.EXTENSION * deadline
            # It has yet to end its last round. If it is far beyond this site's, it has no such intention.
            return deadline * (self._links.round(site) <= self._barrier.round + MAX_AGE)

        yield from self._gather(lambda site: site not in self._ignored and not board.vote(site, number), seconds)
        present = self.company.present(self._now) - board.two_faced
        votes = {site: vote for site in self._members if (vote := board.vote(site, number)) and vote.model}
        return {self._name: own} | {
            site: vote
            for site, vote in votes.items()
            if (site in present or (vote.number == FINAL and site not in board.two_faced))
            and (site not in self._ignored or vote.model in self._held)
        }

    def _choose(self, votes: dict[str, Vote], number: int, own: Holding) -> Waiting[str]:
        models = {site: vote.model for site, vote in votes.items() if vote.model}
        *others, last = ballots.preferences(self._name, models, self._members, number)
        for model in others:
            backers = {site for site in models if models[site] == model}
            if model in self._held or (yield from self._take_candidate(Want(model, own.frozen), backers)):
                self._held.add(model)
                return model
            self._ignored |= backers
        return last

    def _take_candidate(self, want: Want, backers: set[str]) -> Waiting[bool]:
        """Where no backer has a link to this site, the model comes hop by hop, as each site in between accepts it."""
        board, asked, began = self.board, set[str](), self._now
        while not self._better() and self._now - began < self._fetch_seconds:
            votes = {site: board.latest(site, Vote) for site in self.company.linked if site not in asked}
            if holders := [site for site, vote in votes.items() if vote and vote.model == want.model]:
                asked.add(holder := min(holders, key=lambda site: site in board.two_faced | self._ignored))
                if (yield from self._fetch(holder, want, candidate=True)):
                    return True
                began = self._now
            elif not backers & self.company.present(self._now) - asked - board.two_faced:
                break
            elif asked or self._now - began >= self._barrier.deadline.seconds * self._hops:
                self.company.widen(self._now)
            yield from self._pause()
        return False

    def _take_file(self, signers: dict[str, Entry]) -> Waiting[None]:
        seal, asked, began = next(iter(signers.values())).statement.body, set[str](), self._now
        assert isinstance(seal, Seal)
        while signers.keys() - asked and self._now - began < self.company.call_seconds:
            if holders := [site for site in self.company.linked if site in signers and site not in asked]:
                asked.add(holders[0])
                if (yield from self._fetch(holders[0], Want(seal.model), candidate=False)):
                    return
                began = self._now
            self.company.widen(self._now)
            yield from self._pause()

    def _fetch(self, member: str, want: Want, candidate: bool) -> Waiting[bool]:
        """Ask `member` for a model, and have the worker check it."""
        handover, peer, began = self.handover, self._barrier.membership[member], self._now
        handover.ask(member, want)
        peer.received, link, self.awaited = 0, self._links.open[member], [member]

        def over() -> bool:
            earned = min(peer.received, handover.most_bytes) / pace.SLOWEST_LINK
            late = self._now - began > pace.EXTENSION * self._barrier.deadline.seconds + earned
            gone = member not in self.company.linked or self._links.open.get(member) is not link
            return handover.complete or late or gone or (candidate and bool(self._better()))

        yield from self._until(over)
        self.awaited = []
        if not (data := handover.take()):
            return False
        self._order(Inspect(want.model, data, candidate))
        yield from self._until(lambda: bool(self._answer))
        if (accepted := self._answer.pop()) and not candidate:
            handover.file = want.model, data
        return accepted

    # Waiting

    def _gather(self, owes: Callable[[str], bool], seconds: Callable[[str], float]) -> Waiting[None]:
        """Wait until no member that is present owes anything, or its `seconds` have passed."""
        began = self._now
        while True:
            owing = set(filter(owes, self.company.present(self._now) - self.board.two_faced))
            self.awaited = sorted(site for site in owing if self._now - began < seconds(site))
            if not self.awaited:
                self._ignored |= owing
                return
            if self._now - began >= self._barrier.deadline.seconds:
                self.company.widen(self._now)
            yield from self._pause()

    def _until(self, condition: Callable[[], bool]) -> Waiting[None]:
        while not condition():
            yield from self._pause()

    def _pause(self) -> Waiting[None]:
        yield
        self.company.review(self._now)

    def _heeded(self, site: str) -> bool:
        vote = self.board.latest(site, Vote)
        return site not in self._ignored or bool(vote and (vote.model is None or vote.model in self._held))

    def _owes_seal(self, site: str) -> bool:
        final = self.board.said(site, Vote, FINAL)
        if self.board.said(site, Seal) or (final and not final.model):
            return False
        # A site that has no model of its own waits only for those that are at the end of the run.
        return self._heeded(site) and bool(self._held or self.board.latest(site, Vote) or site in self._finishers)

    def _better(self) -> dict[str, Entry]:
        """The signers of another file than this site's, if they are more than its own and cannot all be liars."""
        files, own = self.board.seals(), self.handover.file
        least = max(min(len(self._members) - 1, max(2, self._liars + 1)), 1)
        if own:
            least = max(least, len(files.pop(own[0], ())) + 1)
        elif self._held:
            least = max(least, len(self._members) // 2 + 1)
        best = max(files.values(), key=len, default={})
        return best if len(best) >= least else {}

    @property
    def _finishers(self) -> set[str]:
        return {name for name, member in self._barrier.membership.members.items() if member.state is State.FINISHED}

    @property
    def _fetch_seconds(self) -> float:
        return FETCH_DEADLINES * self._barrier.deadline.seconds * self._hops

    def _order(self, order: Order) -> None:
        self._work().orders.append(order)
