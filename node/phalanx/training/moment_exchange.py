"""When one participant sends its optimiser's second moment, and whose it listens to."""

from collections.abc import Iterable

from phalanx.learning import moments
from phalanx.learning.learner import Learner
from phalanx.protocol.work import Step


class MomentExchange:
    def __init__(self, learner: Learner, enabled: bool) -> None:
        self.outgoing: bytes | None = None
        """What this round's frame carries."""
        self._learner, self._enabled = learner, enabled

    def offer(self, step: Step) -> None:
        """Call it after the round's local steps."""
        learner, self.outgoing = self._learner, None
        due = moments.is_due(step.round, learner.steps * learner.stretch)
        if self._enabled and step.trains and due and (optimizer := learner.adaptive()):
            self.outgoing = learner.moment.summarise(optimizer)

    def hear(self, summaries: Iterable[bytes], liars: int) -> None:
        """`summaries` are the latest of the neighbours that the rule has just listened to."""
        if self.outgoing and (optimizer := self._learner.adaptive()):
            heard = list(summaries)
            if len(heard) > liars:
                self._learner.moment.agree(optimizer, [self.outgoing, *heard], liars, self._learner.steps)
            else:
                self._learner.moment.factors = None
