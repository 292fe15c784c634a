"""How often to exchange, and in how many bits, where the run file gives `steps`.

Each site works out what its own links call for, and tells its neighbours. All take the greatest wish that is not a
liar's, and repeat it. Wishes only ever grow, so the sites come to one choice within the graph's diameter.
"""

import math
from collections import deque
from collections.abc import Container
from statistics import median_low
from typing import NamedTuple

from phalanx.protocol.messages import Proposal
from phalanx.protocol.work import Step
from phalanx.run.config import Choice, Run
from phalanx.run.limits import OPENING_ROUNDS
from phalanx.run.topology import Topology

BITS = {"int8": 8, "int4": 4, "int2": 2, "int1": 1}
LEAST_EXCHANGES, MOST_LOCAL_STEPS = 24, 500
"""Fewer exchanges cost over a point on fully skewed data. These are also the most that a liar can bring about."""
OVERHEAD = 0.25
"""The time that an exchange should take, as a share of that of the steps before it."""
SPARE_SECONDS = 3.0
"""All the exchanges together may always take this long. Nobody gains from shortening a run that is over so soon."""
FEW_STEPS = 16
"""Bits are given up only where they would otherwise call for more local steps than this."""
SMALL_MODEL = 32_000
"""A model of up to this many values crosses any link within its delay, and gains nothing from fewer bits."""
SLOWER, MOST_STRETCH = 1.5, 2.0
"""A site whose steps take SLOWER times the median site's takes fewer, but at least 1 / MOST_STRETCH of them."""
SAMPLES = 5
DEAR_SECONDS, SHORT_OPENING = 0.1, 3
"""Where a frame takes this long on the wire, two rounds show it beyond doubt, and the opening has only this many."""
JITTER = 0.03
"""Seconds of a wait that are put down to scheduling, and not to bytes."""
UNTIMED_STEPS = 8
"""The local steps where there is no clock to go by, as in a simulation that is given no link."""


def frame_bytes(size: int, codec: str) -> float:
    """About how long a frame is, with its scales."""
    return size * (BITS[codec] / 8 + 1 / 128) if codec in BITS else 4 * size


class Costs(NamedTuple):
    step: float
    """Seconds for one local step."""
    exchange: float
    """Seconds for an exchange, apart from its bytes: the delay, the codec and the rule."""
    byte: float
    """Seconds for each byte of a frame, on the slowest link."""

    def of_exchange(self, size: int, codec: str) -> float:
        return self.exchange + self.byte * frame_bytes(size, codec)


class Cadence:
    """One node's view. `size` is the number of values in the model, and `position` the steps that are behind it."""

    def __init__(self, run: Run, graph: Topology, size: int, position: int = 0) -> None:
        assert run.steps
        self.steps, self.position, self._size = run.steps, min(position, run.steps), size
        self.most = max(1, min(MOST_LOCAL_STEPS, run.steps // LEAST_EXCHANGES))
        self.choice: Choice | None = None
        """What is in force. Until there is something, each round takes one step and measures the links."""
        self._script, self._fixed_steps = run.training.cadence, run.training.fixed_local_steps
        self._fixed_codec = run.network.codec if "codec" in run.network.model_fields_set else None
        # Elsewhere a wish must be passed on by single neighbours, or it would not reach everyone.
        self._complete = graph.diameter <= 1
        self._stretches = not run.privacy
        self._own = self.told = Proposal(0, 0, 0, 0, 0, 0.0)
        """`told` is what the neighbours must have heard before the latest Step's frame."""
        self._stretch = 1.0
        self._costs: deque[Costs] = deque(maxlen=SAMPLES)
        self._proposals: dict[str, deque[Proposal]] = {}

    @property
    def codec(self) -> str:
        if self.choice:
            return self.choice.codec
        # A site that has found its link dear need not wait for the others to agree.
        return self._fixed_codec or ("int8" if self._size <= SMALL_MODEL else f"int{min(2, self._own.bits or 2)}")

    @property
    def rounds_left(self) -> int:
        return math.ceil((self.steps - self.position) / (self.choice.local_steps if self.choice else 1))

    def choose(self, costs: Costs) -> tuple[int, str]:
        """The local steps and the codec that these costs call for."""

        def needed(codec: str) -> float:
            return costs.of_exchange(self._size, codec) / max(OVERHEAD * costs.step, SPARE_SECONDS / self.steps)

        codec = self._fixed_codec or "int8"
        if not self._fixed_codec and self._size > SMALL_MODEL:
            enough = max(FEW_STEPS, 1.25 * needed("int1"))
            codec = next((each for each in ("int8", "int4") if needed(each) <= enough), "int2")
            if codec == "int2" and needed(codec) > max(enough, self.most):
                codec = "int1"
        # Rounding to powers of √2 makes sites, and runs, that measure nearly the same choose the same.
        rounded = round(2 ** (round(2 * math.log2(max(1.0, needed(codec)))) / 2))
        return self._fixed_steps or min(self.most, rounded), codec

    def measure(self, step: float, work: float, waited: float, delay: float, transfer: float) -> None:
        """Note a round's seconds: for each step, for the codec and rule, waiting, for one hop, and for a frame.

        A neighbour may be a whole step and its work behind. With several local steps a wait is mostly for
        others' computing, so only the frames' own time counts then.
        """
        sending = max(0.0, waited - delay - step - work - JITTER) if self._own.stride == 1 else transfer
        fixed = work + (waited - sending if self._own.stride == 1 else delay)
        self._costs.append(Costs(step, fixed, sending / frame_bytes(self._size, self.codec)))
        typical = Costs(*map(median_low, zip(*self._costs, strict=True)))
        dear = typical.byte * frame_bytes(self._size, self.codec) >= DEAR_SECONDS
        if len(self._costs) >= (SHORT_OPENING - 1 if dear else SAMPLES):
            local_steps, codec = self.choose(typical)
            self.wish(local_steps, BITS.get(codec, 8))
            if not 0.8 * typical.step < self._own.step_seconds < 1.25 * typical.step:
                self._own = self._own._replace(step_seconds=typical.step)

    def wish(self, local_steps: int, bits: int) -> None:
        own = self._own
        self._own = own._replace(wished_steps=max(own.wished_steps, local_steps), bits=min(own.bits or 8, bits))

    def hear(self, member: str, proposal: Proposal) -> None:
        """A neighbour in lockstep may be a round ahead, so the one before is kept too."""
        self._proposals.setdefault(member, deque(maxlen=2)).append(proposal)

    def advance(self, round: int, next_round: int, trusted: Container[str], liars: int) -> bool:
        """`round` is over, and `trusted` were mixed in it. Returns whether the choice has changed."""
        known = next_round if next_round > round + 1 else round
        heard = [
            earlier[-1]
            for member, proposals in self._proposals.items()
            if member in trusted and (earlier := [each for each in proposals if each.round <= known])
        ]
        self.position += self._own.stride
        if known > round and heard:
            self.position = max(self.position, median_low(each.at(next_round) for each in heard))
        self.position = min(self.position, self.steps)
        before = self.choice
        if self._script:
            self.follow_script(next_round)
        elif self.position < self.steps:
            self.choice = self._agree([self.told, *heard], next_round, liars if self._complete else 0)
        times = [each.step_seconds for each in (self.told, *heard) if 0 < each.step_seconds < math.inf]
        slowness = self.told.step_seconds / median_low(times) if times and self._stretches else 1.0
        self._stretch = min(MOST_STRETCH, slowness) if slowness > SLOWER and not self._script else 1.0
        return self.choice is not before

    def follow_script(self, round: int) -> None:
        self.choice = next((each for each in reversed(self._script) if each.round <= round), None)

    def complete(self, step: Step) -> Step:
        """`step`, with what it is to do. The steps that are left are spread evenly over the rounds that are left."""
        left, usual = self.steps - self.position, self.choice.local_steps if self.choice else 1
        stride = math.ceil(left / self.rounds_left) if left else usual
        self._own = self._own._replace(round=step.round, position=self.position, stride=stride)
        new = self.choice if self.choice and self.choice.round == step.round else None
        if self._own[2:] != self.told[2:] or self.told.at(step.round) != self.position:
            self.told = self._own
        taken = max(1, round(stride / self._stretch))
        return step._replace(
            local_steps=taken, stretch=stride / taken, position=self.position, codec=self.codec, choice=new
        )

    def _agree(self, proposals: list[Proposal], round: int, liars: int) -> Choice | None:
        wishes = [each for each in proposals if each.wished_steps and each.bits in BITS.values()]
        if len(wishes) <= min(liars, len(proposals) - 1):
            return self.choice
        rank = min(liars, len(wishes) - 1)
        local_steps = min(self.most, sorted((each.wished_steps for each in wishes), reverse=True)[rank])
        bits = sorted(each.bits for each in wishes)[rank]
        if round < (SHORT_OPENING if bits <= 2 else OPENING_ROUNDS):
            return self.choice
        if self.choice:
            local_steps, bits = max(local_steps, self.choice.local_steps), min(bits, BITS.get(self.choice.codec, 8))
        self.wish(local_steps, bits)
        chosen = self._fixed_steps or local_steps, self._fixed_codec or f"int{bits}"
        if self.choice and chosen == (self.choice.local_steps, self.choice.codec):
            return self.choice
        return Choice.model_validate({"round": round, "local_steps": chosen[0], "codec": chosen[1]})


def explain(choice: Choice) -> str:
    return f"each round now takes {choice.local_steps} steps and sends {choice.codec}"
