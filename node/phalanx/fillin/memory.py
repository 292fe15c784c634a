"""What a node remembers of its neighbours' gradients, as running means over a few windows of rounds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from phalanx.learning.algorithms.dsgd import Dsgd
from phalanx.learning.learner import Learner
from phalanx.run.limits import OPENING_ROUNDS

WINDOW_OF_ROUND = tuple(round.bit_length() for round in range(OPENING_ROUNDS))
"""Each window is as long as all those before it."""


@dataclass
class Window:
    first_round: int
    model: Tensor
    """The mean of this node's own models, which stands for its neighbours' too."""
    rounds: int = 0
    gradients: dict[str, Tensor] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    own_length: float | None = None
    """Where the steps cannot be undone exactly: the length of this node's own first one, for scale."""


class Memory:
    """Fills during a node's first rounds and then costs no time. It never holds more than `budget` bytes.

    A neighbour that is first heard later gets one window of its own, in the room that it left in the others.
    What does not fit is first the later windows, then the neighbours at the end of `peers`.
    With `latest`, the one window is instead the last round in which each neighbour was heard.
    `scales` gives each neighbour's `Learner.step_scale`.
    """

    def __init__(
        self, learner: Learner, peers: Sequence[str], budget: float, latest: bool, scales: Callable[[str], float]
    ) -> None:
        vectors = int(budget // (4 * len(learner.x)))
        self.peers = set(peers[: max(0, vectors // 2 if latest else vectors - 1)])
        # More than one window also needs each neighbour's momentum while recording.
        room = max(1, (vectors - len(self.peers)) // (len(self.peers) + 1))
        self.windows: list[Window] = []
        self.seen = self._steps = 0
        self.length = sum(window < room for window in WINDOW_OF_ROUND) if self.peers else 0
        self._learner, self._latest, self._scales = learner, latest, scales
        self._momenta: dict[str, tuple[int, Tensor]] = {}
        self._newcomers: dict[str, Window] = {}
        """The windows, not yet full, of neighbours that came later."""
        self._strangers = set(self.peers) if room > 1 and not latest else set()
        """The neighbours that may still need one."""

    @property
    def recording(self) -> bool:
        return self._latest or self.filling or bool(self._strangers)

    @property
    def filling(self) -> bool:
        return not self._latest and self.seen < self.length

    @property
    def _undoable(self) -> bool:
        return isinstance(self._learner, Dsgd) and self._learner.steps * self._learner.stretch == 1

    @property
    def _rate(self) -> float:
        """How far a round moves a large site's model for each unit of gradient."""
        learner = self._learner
        return learner.lr / learner.rate_scale * learner.steps * learner.stretch

    def record(self, round: int, halves: Mapping[str, Tensor], unsent: Tensor | None = None) -> bool:
        """Call it after the node's own step and before its mix, with half-steps of that very round.

        `unsent` is the part of the node's model that its neighbours' models do not have. Returns whether there is
        now more to store that will not change again.
        """
        learner, wanted = self._learner, self.peers if self._latest or self.filling else self._strangers
        halves = {name: half[: len(learner.x)] for name, half in halves.items() if name in wanted}
        if not halves or not learner.lr:
            return False
        start = learner.x if unsent is None else learner.x - unsent
        if not self._latest and not self.filling:
            return sum(self._meet(name, round, start, half) for name, half in halves.items()) > 0
        if self._latest:
            self.windows = [window for window in self.windows if not window.gradients.keys() & halves.keys()]
            for name, half in halves.items():
                step = (start - half) / (self._rate * self._scales(name))
                self.windows.append(Window(round, start.clone(), 1, {name: step}, {name: 1}))
            return False
        if self.seen and learner.steps > self._steps:
            self.length = self.seen  # The opening was cut short, and a long round says less than it would blur.
            self._momenta.clear()
            return True
        self._steps = learner.steps
        if WINDOW_OF_ROUND[self.seen] == len(self.windows):
            own = None if self._undoable else self._own_length()
            self.windows.append(Window(round, torch.zeros_like(learner.x), own_length=own))
        window, self.seen = self.windows[-1], self.seen + 1
        window.rounds += 1
        window.model.lerp_(start, 1 / window.rounds)
        for name, half in halves.items():
            gradient = self._gradient(name, round, start, half)
            count = window.counts[name] = window.counts.get(name, 0) + 1
            window.gradients[name] = window.gradients[name].lerp_(gradient, 1 / count) if count > 1 else gradient
        self._strangers -= halves.keys()
        if not self.filling:
            self._momenta.clear()
        return not self.filling

    def restore(self, windows: list[Window]) -> None:
        self.windows = windows
        self.seen = self.length if windows else 0
        self._strangers -= {name for window in windows for name in window.counts}

    def about(self, peer: str) -> list[Window]:
        return [window for window in self.windows if peer in window.gradients]

    def erase(self, peer: str) -> None:
        self.peers.discard(peer)
        self._strangers.discard(peer)
        self._newcomers.pop(peer, None)
        self._momenta.pop(peer, None)
        for window in self.about(peer):
            del window.gradients[peer], window.counts[peer]

    def _own_length(self) -> float:
        return float(self._learner.x.dist(self._learner.h)) / (self._rate * self._learner.step_scale)

    def _meet(self, name: str, round: int, start: Tensor, half: Tensor) -> bool:
        """Add a round to a newcomer's window, and return whether that is full. Its steps are not undone."""
        step = (start - half).div_(self._rate * self._scales(name))
        if name not in self._newcomers:
            self._newcomers[name] = Window(round, start.clone(), 0, {name: step}, {}, self._own_length())
        window = self._newcomers[name]
        window.rounds = window.counts[name] = window.rounds + 1
        window.model.lerp_(start, 1 / window.rounds)
        window.gradients[name].lerp_(step, 1 / window.rounds)
        if window.rounds * self._learner.steps < OPENING_ROUNDS:
            return False
        self.windows.append(self._newcomers.pop(name))
        self._strangers.remove(name)
        return True

    def _gradient(self, name: str, round: int, start: Tensor, half: Tensor) -> Tensor:
        """Undo the neighbour's step, taking this node's model for the one that it started from."""
        learner, beta = self._learner, self._learner.training.momentum
        gradient = (start - half).div_(self._rate * self._scales(name))
        if self._undoable:
            when, previous = self._momenta.pop(name, (None, None))
            if self.seen < self.length:
                self._momenta[name] = round, gradient.clone()
            if round == 0:
                gradient.div_(1 - beta)
            elif previous is not None and when == round - 1:
                gradient.sub_(previous, alpha=beta).div_(1 - beta)
        return gradient.sub_(learner.x, alpha=learner.training.weight_decay)
