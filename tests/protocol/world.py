"""The real state machines on an imaginary network, in virtual time."""

import heapq
import itertools
import random
from collections import defaultdict

from phalanx.protocol import inbox
from phalanx.protocol.messages import Frame
from phalanx.protocol.rounds import Rounds
from phalanx.run import topology
from phalanx.run.config import Run

TICK, HEARTBEAT = 0.2, 0.4


class Actor:
    """What the daemon does around `Rounds`, with sequence numbers in place of models."""

    def __init__(self, world, name, resume_at):
        self.world, self.name = world, name
        self.rounds = Rounds(name, world.graph, world.run.network, world.now, resume_at)
        self.round, self.sequence, self.frame_round = resume_at or 0, 0, 0
        self.frozen_until, self.backlog = 0.0, []
        self.sent, self.spoke, self.replicas = {}, {}, {}
        self.closed = []
        self.announced = None
        self.later(world.rng.uniform(0, TICK), self.tick)

    def later(self, delay, action, *arguments):
        self.world.at(self.world.now + delay, self.act, action, arguments)

    def act(self, action, arguments):
        if self.world.actors.get(self.name) is not self:
            return
        self.backlog.append((action, arguments))
        while self.backlog and self.world.now >= self.frozen_until:
            action, arguments = self.backlog.pop(0)
            action(*arguments)
            self.settle()

    def tick(self):
        self.rounds.tick(self.world.now)
        for peer in self.sent:
            if self.world.now - self.spoke[peer] >= HEARTBEAT:
                self.tell(peer, "on_status", self.rounds.status())
        self.later(TICK, self.tick)

    def tell(self, peer, method, message):
        self.spoke[peer] = self.world.now
        self.world.carry(self.name, peer, method, message)

    def hear(self, peer, method, message):
        if method == "resync":
            self.sent[peer] = 0
            self.push(peer)
        else:
            getattr(self.rounds, method)(peer, message, self.world.now)

    def link(self, peer):
        self.rounds.on_link(peer, self.world.now)
        self.rounds.on_round_trip(peer, 2 * self.world.latency(self.name, peer))
        self.sent[peer] = 0
        self.tell(peer, "on_status", self.rounds.status())
        self.push(peer)

    def unlink(self, peer):
        self.sent.pop(peer, None)
        self.rounds.on_gone(peer, "the link closed", self.world.now)

    def push(self, peer):
        if self.sequence > self.sent[peer]:
            base = self.sent[peer] if self.sent[peer] == self.sequence - 1 else 0
            label = self.world.labels.get(self.name, self.frame_round)
            self.tell(peer, "on_frame", Frame(self.name, label, self.sequence, base, []))
            self.sent[peer] = self.sequence

    def step(self):
        self.later(self.world.step_seconds(self.name, self.round), self.send)

    def send(self):
        self.sequence, self.frame_round = self.sequence + 1, self.round
        for peer in self.sent:
            self.push(peer)
        self.rounds.open(self.round, self.world.now)

    def settle(self):
        rounds = self.rounds
        if not rounds.started:
            if rounds.begin():
                self.step()
            if (status := rounds.status()) != self.announced:
                self.announced = status
                for peer in self.sent:
                    self.tell(peer, "on_status", status)
        elif rounds.waiting and (decision := rounds.poll()):
            self.mix(decision)
        while rounds.resyncs:
            if (peer := rounds.resyncs.pop()) in self.sent:
                self.tell(peer, "resync", None)
        while rounds.events:
            self.world.events.append((self.name, rounds.events.pop(0)))

    def mix(self, decision):
        assert len(decision.frames) <= inbox.MAX_FRAMES * len(self.rounds.sources), "a queue grew past its bound"
        for frame in decision.frames:
            assert frame.base in (0, self.replicas.get(frame.sender, (0,))[0]), "a change met the wrong replica"
            self.replicas[frame.sender] = frame.sequence, frame.round
        mixed = {sender: self.replicas[sender][1] for sender in decision.present}
        self.closed.append((self.world.now, self.round, mixed))
        assert decision.next_round > self.round
        self.round = decision.next_round
        self.step()


class World:
    """Links are ordered and reliable until they are cut, like gRPC streams."""

    def __init__(self, nodes, shape="complete", seed=0, step=0.01, delay=0.001, absent=(), **network):
        self.run = Run.model_validate({"seed": seed, "network": {"nodes": nodes, "topology": shape, **network}})
        self.graph, self.rng = topology.build(self.run), random.Random(seed)
        self.step_seconds = lambda name, round: step * self.rng.uniform(0.8, 1.2)
        self.latency = lambda one, other: delay
        self.now, self.actors, self.events, self.labels = 0.0, {}, [], {}
        self._queue, self._order = [], itertools.count()
        self._links, self._free_at = {}, defaultdict(float)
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

    def carry(self, sender, receiver, method, message):
        if link := self._links.get(frozenset((sender, receiver))):
            arrival = max(self._free_at[sender, receiver], self.now + self.latency(sender, receiver))
            self._free_at[sender, receiver] = arrival
            self.at(arrival, self._arrive, link, sender, receiver, method, message)

    def _arrive(self, link, sender, receiver, method, message):
        if self._links.get(frozenset((sender, receiver))) is link:
            actor = self.actors[receiver]
            actor.act(actor.hear, (sender, method, message))

    def connect(self, one, other):
        pair = frozenset((one, other))
        if pair in self._links or not pair <= self.actors.keys():
            return
        if (thaw := max(self.actors[name].frozen_until for name in pair)) >= self.now > 0:
            self.at(thaw + 0.01, self.connect, one, other)
            return
        self._links[pair] = object()
        for name, peer in ((one, other), (other, one)):
            self.actors[name].act(self.actors[name].link, (peer,))

    # Faults

    def start(self, name, resume_at=None):
        if name not in self.actors:
            self.actors[name] = Actor(self, name, resume_at)
            for peer in self.graph.neighbours[name]:
                self.at(self.now + self.rng.uniform(0.01, 0.1), self.connect, name, peer)

    def cut(self, one, other, seconds):
        """Close a link, losing what is in flight, and redial after `seconds`."""
        if self._links.pop(frozenset((one, other)), None):
            for name, peer in ((one, other), (other, one)):
                if actor := self.actors.get(name):
                    actor.act(actor.unlink, (peer,))
        self.at(self.now + seconds, self.connect, one, other)

    def stall(self, one, other, seconds):
        self._free_at[one, other] = max(self._free_at[one, other], self.now + seconds)

    def crash(self, name):
        self.actors.pop(name, None)
        for peer in self.graph.neighbours[name]:
            self.cut(name, peer, 0.1)

    def freeze(self, name, seconds):
        if actor := self.actors.get(name):
            actor.frozen_until = max(actor.frozen_until, self.now + seconds)
            self.at(actor.frozen_until, actor.act, actor.settle, ())

    # What happened

    def saw(self, kind):
        """Who observed this of whom."""
        return [(node, event.peer) for node, event in self.events if event.kind == kind]

    def stalls(self, name, over=0.5):
        times = [time for time, *_ in self.actors[name].closed]
        return [after - before for before, after in itertools.pairwise(times) if after - before > over]

    def pace(self, name, seconds):
        return sum(time > self.now - seconds for time, *_ in self.actors[name].closed) / seconds
