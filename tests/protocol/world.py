"""The real protocol on an imaginary network, in virtual time. Only the tensors are left out."""

import heapq
import itertools
import random
import struct
from collections import defaultdict, deque
from typing import NamedTuple

from phalanx.protocol import wire
from phalanx.protocol.cadence import BITS
from phalanx.protocol.core import Core, Setup
from phalanx.protocol.messages import FINE, WHOLE, ChunkSizes, Frame
from phalanx.protocol.work import Apply, Decision, Encode, Ending, Fork, Offer, Parcel, Step, Work
from phalanx.run import topology
from phalanx.run.config import Run
from phalanx.v1 import peer_pb2 as pb

TICK = 0.2
SYNTHESIS_SECONDS = 0.5
VERSIONS = struct.Struct("<QQ")
"""A payload begins with the version of the replica that it changes, and the version that results."""


class Stamp(NamedTuple):
    """A signature that is only the signer's name."""

    name: str

    def sign(self, text):
        return self.name.encode()

    def verify(self, site, signed):
        return signed.signature == site.encode()


class Closed(NamedTuple):
    time: float
    round: int
    mixed: dict
    """The round of each sender's replica."""
    virtual: dict
    leaders: list


class Actor:
    """A node: its Core, and a worker that carries out orders with version numbers in place of models."""

    def __init__(self, world, name, resume_at, rounds, steps, departed):
        self.world, self.name, self.steps = world, name, steps
        counted = world.run.steps
        hello = pb.Hello(
            rounds=counted or (0 if steps else rounds), counts_steps=bool(counted), process=world.rng.getrandbits(64)
        )
        self.core = Core(
            world.run,
            world.graph,
            Setup(
                name, hello, world.sizes, Stamp(name), resume_at, departed=departed, size=world.sizes.codecs[FINE][0]
            ),
            world.now,
        )
        self.round, self.step, self.ending = resume_at or 0, None, None
        self.closed, self.trained, self.overdue, self.departed = [], [], [], departed
        self.taken = []
        self.frozen_until, self.backlog = 0.0, deque()
        self.orders, self.busy = deque(), False
        self.feeds, self.forks, self.replicas, self.agents = {}, {}, {}, {}
        self.later(world.rng.uniform(0, TICK), self.tick)

    def later(self, delay, action, *arguments):
        self.world.at(self.world.now + delay, self.act, action, arguments)

    def act(self, action, arguments=()):
        self.backlog.append((action, arguments))
        while self.backlog and self.world.now >= self.frozen_until and self.world.actors.get(self.name) is self:
            action, arguments = self.backlog.popleft()
            action(*arguments)
            self.settle()

    # The event loop

    def tick(self):
        self.core.tick(self.world.now)
        self.later(TICK, self.tick)

    def link(self, peer, hello):
        self.core.on_link(peer, hello, self.world.now)

    def unlink(self, peer):
        self.core.on_closed(peer, "the link closed", self.world.now)

    def hear(self, peer, data):
        self.core.receive(peer, data, self.world.now)

    def settle(self):
        world, work = self.world, self.core.drain() or Work()
        world.events += [(self.name, event) for event in work.events]
        self.overdue += work.overdue or ()
        self.departed = self.departed if work.departed is None else work.departed
        for peer in sorted(work.flush):
            while data := self.core.transmit(peer, world.now):
                world.carry(self.name, peer, data)
        for peer in work.close:
            world.at(world.now, world.cut, self.name, peer, 0.1)
        for peer in work.dial:
            world.at(world.now + world.rng.uniform(0.01, 0.1), world.connect, self.name, peer)
        self.orders += work.orders
        assert len(self.orders) < 100, "the worker's queue grew past its bound"
        if self.orders and not self.busy:
            while self.orders and not self.busy:
                self.obey(self.orders.popleft())
            self.settle()
        elif self.core.closed and self.name not in world.ended:
            world.ended[self.name] = self
            world.at(world.now, world.crash, self.name)

    # The worker

    def obey(self, order):
        match order:
            case Step():
                self.begin(order)
            case Decision():
                self.mix(order)
            case Ending():
                self.ending, self.busy = order, True
                self.core.close(order.state == "finished")
            case Apply(frames):
                self.apply(frames)
                self.core.applied()
            case Fork(member, sender):
                self.forks[member, sender] = self.feeds[sender]
            case Encode(member, sender, whole) if sender in self.feeds:
                sequence, version = self.feeds[sender]
                if not whole:
                    sequence, base = self.forks[member, sender]
                    self.forks[member, sender] = (sequence := sequence + 1), version
                self.core.supply(order, self.pack(sender, sequence, 0 if whole else base, version))

    def begin(self, step):
        if self.steps == step.round:
            self.steps = None
            self.core.out_of_steps(None)
        else:
            self.busy, self.round = True, step.round
            seconds = self.world.step_seconds(self.name, step.round)
            self.later(seconds * (step.local_steps or 1), self.offer, step, seconds)

    def offer(self, step, seconds):
        now, self.step, self.busy = self.world.now, step, False
        self.trained += [step.round] * step.trains
        self.taken += [step] * step.trains
        self.agents = {peer: self.agents.get(peer, now + SYNTHESIS_SECONDS) for peer in sorted(step.duties)}
        senders = [*(peer for peer, ready in self.agents.items() if ready <= now), self.name]
        before = {sender: self.feeds.get(sender, (0, 0)) for sender in senders}
        self.feeds = {sender: (sequence + 1, next(self.world.versions)) for sender, (sequence, _) in before.items()}
        parcels = [self.pack(each, self.feeds[each][0], before[each][1], self.feeds[each][1]) for each in senders]
        self.core.offer(Offer(parcels, frozenset(), self.world.graph.liars(self.name), seconds), now)

    def pack(self, sender, sequence, base, version):
        codec = (self.step.codec or FINE) if base else WHOLE
        first, *others = self.world.sizes.codecs[codec]
        chunks = [VERSIONS.pack(base, version).ljust(first), *map(bytes, others)]
        round, until = self.world.lies.get(self.name, lambda *truth: truth)(self.step.round, self.step.horizon)
        frame = Frame(sender, round, sequence, sequence - 1 if base else 0, until, chunks, codec)
        return Parcel(sender, sequence, not base, wire.pack_frame(frame))

    def apply(self, frames):
        assert len(frames) <= self.world.sizes.window * len(self.world.run.members), "a queue grew past its bound"
        for frame in frames:
            base, version = VERSIONS.unpack_from(frame.chunks[0])
            assert base in (0, self.replicas.get(frame.sender, (0,))[0]), "a change met the wrong replica"
            self.replicas[frame.sender] = version, frame.round

    def mix(self, decision):
        self.apply(decision.frames)
        mixed = {sender: self.replicas[sender][1] for sender in decision.lags}
        assert decision.lags == {sender: self.round - round for sender, round in mixed.items()}
        self.closed.append(Closed(self.world.now, self.round, mixed, decision.virtual, decision.leaders))
        assert not decision.next or decision.next.round > self.round
        self.obey(decision.next or Ending("finished", ""))


class World:
    """Links are ordered and reliable until they are cut, like gRPC streams, and buffer all that they are given."""

    def __init__(
        self,
        nodes,
        shape="complete",
        seed=0,
        step=0.01,
        delay=0.001,
        size=16,
        absent=(),
        agents=False,
        steps=None,
        **network,
    ):
        """`size` is the length of a change in bytes. A full frame is four times as long."""
        network = {"nodes": nodes, "topology": shape, **network}
        fill_in = {"method": "prototype" if agents else "drop"}
        self.run = Run.model_validate({"seed": seed, "steps": steps, "network": network, "fill_in": fill_in})
        self.graph, self.rng = topology.build(self.run), random.Random(seed)
        self.sizes = ChunkSizes(
            {WHOLE: [size] * 4} | {name: [max(16, size * bits // 8)] for name, bits in BITS.items()}
        )
        self.step_seconds = lambda name, round: step * self.rng.uniform(0.8, 1.2)
        self.latency = lambda one, other: delay
        self.megabits = {}
        """Each node's uplink, which its links share equally. One that is not listed has no limit."""
        self.lies = {}
        """For a liar, a function from the true round and horizon to those that its frames give."""
        self.now, self.actors, self.ended, self.events = 0.0, {}, {}, []
        self.carried, self.versions = defaultdict(int), itertools.count(1)
        self._queue, self._order = [], itertools.count()
        self._links, self._wanted = {}, set()
        self._free_at, self._arrives_at, self._cut_until = (defaultdict(float) for _ in range(3))
        for name in self.run.members:
            if name not in absent:
                self.start(name)

    def at(self, time, action, *arguments):
        heapq.heappush(self._queue, (time, next(self._order), action, arguments))

    def run_for(self, seconds):
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
        self.now = end

    def carry(self, sender, receiver, data):
        way = sender, receiver
        if link := self._links.get(frozenset(way)):
            rate = self.megabits.get(sender, float("inf")) * 125_000 / len(self.graph.neighbours[sender])
            self._free_at[way] = max(self._free_at[way], self.now) + len(data) / rate
            self._arrives_at[way] = max(self._arrives_at[way], self._free_at[way] + self.latency(*way))
            self.carried[way] += len(data)
            self.at(self._arrives_at[way], self._arrive, link, sender, receiver, data)

    def _arrive(self, link, sender, receiver, data):
        if self._links.get(frozenset((sender, receiver))) is link:
            actor = self.actors[receiver]
            actor.act(actor.hear, (sender, data))

    def connect(self, one, other):
        self._wanted.add(pair := frozenset((one, other)))
        if pair in self._links or not pair <= self.actors.keys() or pair & self.ended.keys():
            return
        thaw = max(self._cut_until[pair], *(self.actors[name].frozen_until for name in pair))
        if thaw >= self.now:
            self.at(thaw + 0.01, self.connect, one, other)
            return
        self._links[pair] = object()
        for name, peer in ((one, other), (other, one)):
            self._free_at[name, peer] = self._arrives_at[name, peer] = 0.0
            self.actors[name].act(self.actors[name].link, (peer, self.actors[peer].core.hello))

    # Faults

    def start(self, name, resume_at=None, rounds=10**9, steps=None, departed=frozenset()):
        """With `steps`, the node is a loop that ends after that many, and says nothing of it beforehand."""
        if name not in self.actors:
            self.ended.pop(name, None)
            self.actors[name] = Actor(self, name, resume_at, rounds, steps, departed)
            for peer in self.run.members:
                if frozenset((name, peer)) in self._wanted:
                    self.at(self.now + self.rng.uniform(0.01, 0.1), self.connect, name, peer)

    def cut(self, one, other, seconds):
        """Close a link, losing what is in flight, and redial after `seconds`."""
        pair = frozenset((one, other))
        self._cut_until[pair] = max(self._cut_until[pair], self.now + seconds)
        if self._links.pop(pair, None):
            for name, peer in ((one, other), (other, one)):
                if actor := self.actors.get(name):
                    actor.act(actor.unlink, (peer,))
            self.connect(one, other)

    def stall(self, one, other, seconds):
        self._free_at[one, other] = max(self._free_at[one, other], self.now + seconds)

    def crash(self, name):
        self.actors.pop(name, None)
        for peer in self.run.members:
            self.cut(name, peer, 0.0)

    def freeze(self, name, seconds):
        if actor := self.actors.get(name):
            actor.frozen_until = max(actor.frozen_until, self.now + seconds)
            self.at(actor.frozen_until, actor.act, actor.settle)

    # What happened

    def saw(self, kind):
        """Who observed this of whom."""
        return [(node, event.peer) for node, event in self.events if event.kind == kind]

    def stalls(self, name, over=0.5):
        times = [each.time for each in self.actors[name].closed]
        return [after - before for before, after in itertools.pairwise(times) if after - before > over]

    def pace(self, name, seconds):
        return sum(each.time > self.now - seconds for each in self.actors[name].closed) / seconds

    def in_lockstep(self):
        """Whether every node has mixed every neighbour's frame of every round."""
        return all(
            (each.round, each.mixed) == (index, dict.fromkeys(self.graph.neighbours[name], index))
            for name, actor in (self.actors | self.ended).items()
            for index, each in enumerate(actor.closed)
        )
