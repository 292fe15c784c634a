"""How long a run takes on a given link, for `check` and the simulator."""

from typing import NamedTuple

from phalanx.errors import PhalanxError
from phalanx.protocol.cadence import Cadence, frame_bytes
from phalanx.protocol.course import Course
from phalanx.protocol.horizon import Horizon
from phalanx.run.config import Choice, Run
from phalanx.run.topology import Topology

FRAMING = 1.05
"""TLS, HTTP/2, TCP and IP add about this much to a frame."""


class Link(NamedTuple):
    """Every site's uplink, which its neighbours' frames share."""

    megabits: float
    delay: float
    """Seconds, each way."""

    @classmethod
    def given(cls, megabits: float, milliseconds: float) -> "Link":
        if not (0.001 <= megabits <= 1e6 and 0 <= milliseconds <= 60_000):
            raise PhalanxError("--link takes a rate in Mbit/s and a delay in milliseconds, such as --link 20 25")
        return cls(megabits, milliseconds / 1000)

    def transfer(self, graph: Topology, size: int, codec: str) -> float:
        degree = max(map(len, graph.neighbours.values()))
        return degree * FRAMING * frame_bytes(size, codec) / (125_000 * self.megabits)


def clock_round(course: Course, link: Link, transfer: float, steps: int, step: float, work: float) -> float:
    """The seconds that a round takes, of which the course's cadence is told as it would be on that link."""
    if course.cadence and steps:
        course.cadence.measure(step, work, transfer + link.delay, link.delay, transfer)
    return steps * step + work + transfer + link.delay


def estimate(run: Run, graph: Topology, size: int, step: float, steps: int, link: Link) -> tuple[float, Choice | None]:
    """The seconds that the run takes if each of a round's usual `steps` takes `step` seconds, and the cadence."""
    cadence = Cadence(run, graph, size) if run.steps else None
    course, seconds = Course(Horizon(run, graph, run.members[0], run.length), cadence, 0, lambda *_: None), 0.0
    while order := course.step():
        transfer = link.transfer(graph, size, order.codec or run.network.codec)
        each = clock_round(course, link, transfer, (order.local_steps or steps) * order.trains, step, 0.0)
        # Once the cadence is settled, all the rounds that train are alike.
        alike = max(1, order.horizon - order.round) if not cadence or cadence.choice else 1
        seconds += alike * each
        if cadence and alike > 1:
            cadence.position = cadence.steps
        course.advance(order.round + alike, {}, 0, adopts=False)
    return seconds, cadence.choice if cadence else None
