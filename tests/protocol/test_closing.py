"""The closing in virtual time. A model is a point on a line, and is close to those within 1 of it."""

import hashlib
import json
import random

import pytest

from phalanx.errors import Violation
from phalanx.protocol import statements, wire
from phalanx.protocol.messages import Slice, Want
from phalanx.protocol.statements import Roll, Scores, Seal, Signed, Vote
from phalanx.protocol.work import Ending, Holding, Inspect, Lend, Over, Sealed, Settle
from phalanx_cluster.attacks import two_faced
from tests.protocol import world as imaginary

ROUNDS = 3
FAR = 50.0


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Site(imaginary.Actor):
    def __init__(self, world, name, resume_at, *_):
        super().__init__(world, name, resume_at, ROUNDS, None, frozenset())
        self.own = json.dumps(world.points[name]).encode()
        self.held, self.file, self.signers, self.scores = {digest(self.own): self.own}, None, [], None

    def obey(self, order):
        closing, world = self.core.closing, self.world
        match order:
            case Ending(state):
                world.at_closing(self)
                holding = Holding(digest(self.own), "", world.extras.get(self.name, frozenset()))
                self.core.begin_closing(holding if state == "finished" else None)
            case Lend(member, want):
                world.loans += 1
                closing.handover.lend(member, want.model, self.held.get(want.model, b""))
            case Inspect(model, data, candidate):
                accepted = digest(data) == model and not (candidate and abs(float(data) - float(self.own)) > 1)
                self.held |= {model: data} if accepted else {}
                closing.inspected(accepted)
            case Settle(model, extras):
                file = json.dumps([float(self.held[model]), sorted(extras)]).encode()
                closing.seal(Seal(model=digest(file), run_file=world.run.digest, rounds=ROUNDS), file)
            case Sealed(file, seals):
                self.file, self.signers = file, sorted(each.read().site for each in seals)
                closing.board.post(Scores(rows=1))
            case Over(scores):
                self.scores, self.over_at = scores, world.now
                if self.name not in world.staying:
                    self.core.close(True)
            case _:
                super().obey(order)


class World(imaginary.World):
    def __init__(self, points, shape="complete", **options):
        self.points = {f"node-{index}": point for index, point in enumerate(points)}
        self.extras, self.staying, self.loans, self.at_closing = {}, set(), 0, lambda site: None
        super().__init__(len(points), shape, delay=0.02, **options)

    def outcome(self, without=(), seconds=400):
        names = [name for name in self.points if name not in without]
        while self.now < seconds and not all(getattr((self.actors | self.ended).get(n), "over_at", 0) for n in names):
            self.run_for(1)
        sites = [(self.actors | self.ended)[name] for name in names]
        assert all(site.scores is not None for site in sites), "the closing never ended"
        [file] = {site.file for site in sites}
        assert all(set(names) <= set(site.signers) for site in sites)
        return json.loads(file)


@pytest.fixture(autouse=True)
def closing_sites(monkeypatch):
    monkeypatch.setattr(imaginary, "Actor", Site)


def scattered(rng, count):
    return [round(rng.random(), 3) for _ in range(count)]


def test_sites_that_hold_the_same_bits_send_no_model_and_need_four_hops():
    world, began = World([0.5] * 4), []
    world.at_closing = lambda site: began.append(world.now)
    assert world.outcome() == [0.5, []] and not world.loans
    assert max(site.over_at for site in world.ended.values()) - max(began) < 4.5 * 0.02


def test_only_the_extras_that_all_have_go_into_the_file():
    world = World([0.5] * 4, "ring")
    world.extras = {name: frozenset({"a" * 16, "b" * 16}) for name in world.points} | {"node-2": frozenset({"a" * 16})}
    assert world.outcome() == [0.5, ["a" * 16]] and not world.loans


def say(site, change):
    """The site signs `change(body, member)` for each member in place of its own statements, or nothing for None."""
    board = site.core.closing.board
    spread = board.spread

    def lie(entry, member):
        if entry.statement.site != site.name:
            spread(entry, member)
        elif body := change(entry.statement.body, member):
            spread(board.sign(body), member)

    board.spread = lie


def flatters(site):
    """It tells each site that it has that site's model."""
    theirs = {name: digest(json.dumps(point).encode()) for name, point in site.world.points.items()}
    say(site, lambda body, to: body.model_copy(update={"model": theirs[to]}) if isinstance(body, Vote) else body)


def offers_far_models(site):
    """Each site is offered a model of its own, which is really served."""
    lies = {name: json.dumps(FAR + index).encode() for index, name in enumerate(site.world.points)}
    site.held |= {digest(each): each for each in lies.values()}
    say(site, lambda body, to: body.model_copy(update={"model": digest(lies[to])}) if isinstance(body, Vote) else body)


def insists_on_a_far_model(site):
    site.own = json.dumps(FAR).encode()
    site.held = {digest(site.own): site.own}


def never_lends(site):
    site.core.closing.handover.on_want = lambda *_: None


def lends_rubbish(site):
    site.core.closing.handover.on_want = lambda to, want: site.core.closing.handover.lend(to, want.model, to.encode())


def is_mute(site):
    site.core.closing.board.spread = lambda *_: None


def hides_the_others(site):
    """It passes nothing on, says that it hears nobody else, and agrees with each site."""
    flatters(site)
    board, flatter = site.core.closing.board, site.core.closing.board.spread

    def lie(entry, member):
        if isinstance(body := entry.statement.body, Roll):
            entry = (
                board.sign(body.model_copy(update={"linked": [member]})) if entry.statement.site == site.name else entry
            )
        if entry.statement.site == site.name:
            flatter(entry, member)

    board.spread = lie


def is_two_faced(site):
    two_faced.corrupt(site.core.closing.board, site.name)


LIES = [
    flatters,
    offers_far_models,
    insists_on_a_far_model,
    never_lends,
    lends_rubbish,
    is_mute,
    hides_the_others,
    is_two_faced,
]


@pytest.mark.parametrize("shape", ["complete", "ring", "star"])
@pytest.mark.parametrize("lie", LIES)
def test_a_liar_neither_chooses_the_model_nor_blocks_it(shape, lie):
    for seed, (count, liar) in enumerate([(3, 0), (4, 0), (4, 3), (6, 0), (6, 2)]):
        world = World(points := scattered(random.Random(seed), count), shape, seed=seed)
        world.at_closing = lambda site, liar=liar: site.name == f"node-{liar}" and lie(site)
        assert world.outcome(without=[f"node-{liar}"])[0] in points


@pytest.mark.parametrize("shape", ["complete", "ring", "star"])
def test_a_death_at_any_moment_leaves_the_rest_with_one_model(shape):
    for seed in range(20):
        rng = random.Random(seed)
        world, victim = World(scattered(rng, 5), shape, seed=seed), f"node-{rng.choice([0, 0, 1, 3])}"

        def doom(site, world=world, victim=victim, seed=seed):
            if site.name == victim:
                fault = world.crash if seed % 4 else lambda name: world.freeze(name, 1e6)
                world.at(world.now + 0.021 + 0.012 * seed, fault, victim)

        world.at_closing = doom
        world.outcome(without=[victim])


def test_a_site_that_missed_the_end_gets_the_file_from_one_that_stays():
    world = World([0.1, 0.2, 0.3, FAR], "ring", absent=["node-3"], patience=5)
    world.staying = {"node-1"}
    model = world.outcome(without=["node-3"])
    world.start("node-3", resume_at=1)
    world.run_for(5)
    late = world.ended["node-3"]
    assert json.loads(late.file) == model and late.signers == ["node-0", "node-1", "node-2"]


def test_a_site_that_is_apart_does_not_sign_the_others_model():
    world = World([FAR, 0.1, 0.2, 0.3])
    assert world.outcome(without=["node-0"])[0] != FAR
    assert "node-0" not in world.ended["node-1"].signers


def signed_by(name, body, run="phalanx/0", process=0):
    text = statements.Statement(site=name, run=run, process=f"{process:016x}", body=body).text()
    return Signed(text, name.encode())


@pytest.mark.parametrize(
    "statement",
    [
        Signed(b"[" * 50_000, b"node-1"),
        Signed(signed_by("node-1", Scores()).text.replace(b'"rows":0', b'"rows":-1'), b"node-1"),
        Signed(signed_by("node-1", Scores(loss=1.5)).text.replace(b"1.5", b"NaN"), b"node-1"),
        Signed(signed_by("node-1", Scores(metrics={"x": 1.0})).text.replace(b'"x"', b'"\\u001b"'), b"node-1"),
        Signed(signed_by("node-1", Scores()).text + b" ", b"node-1"),
        signed_by("node-2", Scores())._replace(signature=b"node-1"),
        signed_by("node-1", Scores(), run="another/0"),
    ],
)
def test_a_bad_statement_costs_its_sender_the_link(statement):
    world = World([0.0] * 3, step=100)
    world.run_for(1)
    world.carry("node-1", "node-0", wire.pack([statement]))
    world.run_for(0.05)
    assert world.saw("suspected")[0] == ("node-0", "node-1")


def test_votes_from_an_earlier_run_cannot_frame_a_neighbour():
    world = World([0.0] * 3, step=100)
    world.run_for(1)
    old = [signed_by("node-2", Vote(number=0, model=digest(bytes(each)))) for each in (1, 2)]
    world.carry("node-1", "node-0", wire.pack(old))
    world.run_for(0.05)
    assert not world.actors["node-0"].core.closing.board.two_faced


def test_a_model_that_is_too_large_or_unasked_for_is_not_held():
    handover = World([0.0] * 2).actors["node-0"].core.closing.handover
    handover.on_slice("node-1", Slice("a", b"unasked", last=False))
    assert not handover.received
    handover.ask("node-1", Want("a"))
    with pytest.raises(Violation, match="too large"):
        handover.on_slice("node-1", Slice("a", bytes(handover.most_bytes + 1), last=False))
