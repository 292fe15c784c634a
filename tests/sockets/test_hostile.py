"""Three honest nodes, and a listed member that sends whatever it likes."""

import asyncio
import contextlib
import datetime
import itertools
import math

import grpc
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from phalanx.daemon import site
from phalanx.protocol import wire
from phalanx.protocol.messages import Frame, Goodbye, Ping, Resync, Status
from phalanx.training import codec
from phalanx.transport import channels
from phalanx.transport.identity import Identity
from phalanx.transport.links import knock
from phalanx.transport.streams import BROKEN
from tests.support import TASKS, until

HONEST = ["alice", "bob", "carol"]
DEADLINE = 1.0
RUN = f"""
rounds = 40
task = {{ name = "{TASKS}:blobs", options = {{ hidden = 8 }} }}
training = {{ lr = 0.5 }}
network = {{ round_timeout = {DEADLINE} }}
"""
ADAPTIVE = "network.wait=adaptive"
SIZE = 90
WIDE = 50_000
"""A hidden layer this wide makes a full frame three chunks long."""


def full(round=0, value=0.0, sender="mallory", size=SIZE, sequence=1):
    chunks = [
        np.full(length // 4, value, "<f4").tobytes() for length in codec.Layout(size, size).chunk_sizes("float32")
    ]
    return wire.pack_frame(Frame(sender, round, sequence, 0, 40, chunks, "float32"))


def change(sequence, byte=b"\0", round=None):
    payload = byte * codec.Layout(SIZE, SIZE).chunk_sizes("int8")[0]
    return wire.pack_frame(Frame("mallory", round or sequence - 1, sequence, sequence - 1, 40, [payload], "int8"))


def every_round(make):
    """The last frame is from beyond the end, so that its sender is not waited for in the mixing-only rounds."""
    return [message for round in (*range(40), 99) for message in make(round)]


class Mallory:
    def __init__(self, run, hello):
        self.run, self.hello = run, hello
        self.identity = site.load(run.path, "mallory").identity
        self.written = 0

    @contextlib.asynccontextmanager
    async def link(self, victim):
        async with channels.dial(self.run.addresses[victim], victim, self.identity, use_proxy=False) as channel:
            call = channel.stream_stream(f"/{channels.SERVICE}/Link")(wait_for_ready=True)
            await call.write(wire.pack(self.hello))
            await call.read()
            await call.write(wire.pack(Status(started=True)))
            yield call

    async def attack(self, node, messages):
        """Send `messages` once the victim has begun, with heartbeats before and after, and never read."""
        with contextlib.suppress(*BROKEN):
            async with self.link(node.name) as call:
                await until(lambda: node.communicator.core.started)
                for message in messages:
                    await call.write(message)
                    self.written += 1
                while True:
                    await call.write(wire.pack(Status(started=True)))
                    await asyncio.sleep(0.1)


async def suffer(sites, messages, *overrides):
    """Train through an attack, check what must hold under any, and return what alice saw."""
    run = sites([*HONEST, "mallory"], RUN, dial_only=["mallory"])
    nodes = [run.node(name, *overrides) for name in HONEST]
    mallory = Mallory(run, nodes[0].communicator.core.hello)
    training = asyncio.create_task(run.train(*nodes))
    await until(lambda: all(node.communicator.core.clock for node in nodes))
    attacks = [asyncio.create_task(mallory.attack(node, messages())) for node in nodes]
    try:
        results = await training
    finally:
        for attack in attacks:
            attack.cancel()
        await asyncio.gather(*attacks, return_exceptions=True)
    for node, result in zip(nodes, results, strict=True):
        assert result.state == "finished" and node.logbook.timing.ran == result.round
        assert node.trainer.learner.model.isfinite().all()
        assert node.logbook.timing.longest < DEADLINE + 0.6
        assert any("hidden" in each for each in overrides) or result.score.accuracy > 0.85
        assert {event.peer for event in run.watchers[node.name].events} <= {"mallory"}
    assert mallory.written or not list(messages())
    return run.watchers["alice"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (full(size=SIZE + 1), "had 364 bytes, not 360"),
        (full(size=1), "had 4 bytes"),
        ([b"\xff" * 20], "not a message"),
        ([b""], "unexpected message"),
        (full() + change(2) + change(2), "builds on 1, but 2 came last"),
        (full() + change(3), "builds on 2, but 1 came last"),
        ([bytes(wire.MAX_MESSAGE_BYTES + 1), b""], "closed"),
        ([wire.pack_part(bytes(600_000), last=False)] * 3, "too long"),
    ],
    ids=["long", "short", "garbage", "empty", "repeated", "skipped", "oversized", "parts"],
)
async def test_a_malformed_frame_costs_its_sender_the_link(sites, messages, cause):
    seen = await suffer(sites, lambda: messages)
    assert cause in seen.saw("suspected")[0].reason


@pytest.mark.parametrize(
    ("order", "cause"), [([0, 1, 3], "cut short"), ([0, 0], "out of order"), ([0, 2, 1], "out of order")]
)
async def test_truncated_repeated_and_reordered_chunks_cost_the_link(sites, order, cause):
    chunks = full(size=11 * WIDE + 2) + full(size=11 * WIDE + 2, sequence=2)
    overrides = f"task.options.hidden={WIDE}", "rounds=4", "training.batch_size=2", "training.lr=1e-3"
    seen = await suffer(sites, lambda: [chunks[index] for index in order], *overrides)
    assert cause in seen.saw("suspected")[0].reason


@pytest.mark.parametrize("rule", ["rtc+", "mean"])
@pytest.mark.parametrize(
    "messages",
    [
        every_round(lambda round: full(round, math.nan)),
        every_round(lambda round: full(round, math.inf)),
        full(value=math.nan) + [change(sequence, b"\xff", round=99)[0] for sequence in range(2, 20)],
    ],
    ids=["nan", "infinity", "nan-scales"],
)
async def test_non_finite_models_are_left_out(sites, messages, rule):
    seen = await suffer(sites, lambda: messages, f"aggregation.rule={rule}")
    assert len(seen.saw("non-finite")) == 1


async def test_the_largest_finite_model_is_clipped(sites):
    seen = await suffer(sites, lambda: every_round(lambda round: full(round, 3e38)))
    assert not seen.saw("non-finite")


async def test_a_round_far_ahead_neither_moves_nor_ends_the_run(sites):
    seen = await suffer(sites, lambda: full(2**64 - 1))
    assert not seen.saw("late")


async def test_one_members_goodbye_does_not_end_the_run(sites):
    seen = await suffer(sites, lambda: [wire.pack(Goodbye.FINISHED)])
    assert not seen.saw("lost")


async def test_heartbeats_without_frames_cost_an_adaptive_run_one_deadline(sites):
    seen = await suffer(sites, list, ADAPTIVE)
    assert [event.kind for event in seen.events] == ["late"]


async def test_frames_in_another_members_name_are_ignored(sites):
    seen = await suffer(sites, lambda: every_round(lambda round: full(round, math.nan, sender="bob")), ADAPTIVE)
    assert not seen.saw("non-finite")


@pytest.mark.parametrize(
    "flood",
    [
        lambda: itertools.repeat(full(99)[0], 100_000),
        lambda: itertools.repeat(wire.pack(Resync("alice")), 100_000),
        lambda: itertools.repeat(wire.pack(Ping(1)), 100_000),
    ],
    ids=["full-frames", "resyncs", "pings"],
)
async def test_a_flood_does_not_stall_the_run(sites, flood):
    seen = await suffer(sites, lambda: itertools.chain(full(99), flood()))
    assert not seen.saw("suspected")


async def test_changes_beyond_the_window_stall_nothing_and_cost_at_most_the_link(sites):
    seen = await suffer(
        sites, lambda: itertools.chain(full(99), (change(each, round=99)[0] for each in range(2, 10**5)))
    )
    assert all("not yet used" in event.reason for event in seen.saw("suspected"))


async def test_a_stream_that_is_never_read_blocks_nothing(sites):
    overrides = f"task.options.hidden={WIDE}", "training.batch_size=2", "training.lr=1e-3"
    seen = await suffer(sites, lambda: full(99, size=11 * WIDE + 2), *overrides)
    assert not seen.saw("late")


async def test_a_new_link_under_the_same_name_replaces_the_old_one(sites):
    run = sites(["alice", "bob", "mallory"], RUN, dial_only=["mallory"])
    task = run.start(alice := run.node("alice"))
    mallory, links = Mallory(run, alice.communicator.core.hello), alice.communicator.links.open
    async with mallory.link("alice") as old:
        await until(lambda: "mallory" in links)
        first, opened = links["mallory"], alice.communicator.core.clock
        await until(lambda: alice.communicator.core.clock > opened + 0.3)
        async with mallory.link("alice"):
            while await old.read() is not grpc.aio.EOF:
                pass
            assert links["mallory"] is not first and run.watchers["alice"].events == []
    alice.stop()
    await task


async def test_a_certificate_that_a_member_signed_is_nobody(sites):
    run = sites(["alice", "bob", "mallory"], RUN, dial_only=["mallory"])
    task = run.start(alice := run.node("alice"))
    await until(lambda: alice.communicator.core.clock)
    real = site.load(run.path, "mallory").identity
    subjects = {name: x509.load_pem_x509_certificate(pem).subject for name, pem in real.certificates.items()}
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    dates = datetime.datetime(2020, 1, 1), datetime.datetime(2999, 1, 1)
    signed = x509.CertificateBuilder(subjects["mallory"], subjects["bob"], key.public_key(), 1, *dates).sign(
        serialization.load_pem_private_key(real.key, None), hashes.SHA256()
    )
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    forged = Identity("bob", key_pem, real.certificates | {"bob": signed.public_bytes(pem)})
    for channel in (
        channels.dial(run.addresses["alice"], "alice", forged, use_proxy=False),
        grpc.aio.insecure_channel(run.addresses["alice"], [("grpc.enable_http_proxy", 0)]),
    ):
        async with channel:
            with pytest.raises(grpc.aio.AioRpcError):
                await knock(channel, alice.communicator.core.hello)
    async with channels.dial(run.addresses["alice"], "alice", real, use_proxy=False) as channel:
        assert await knock(channel, alice.communicator.core.hello) == alice.communicator.core.hello
    alice.stop()
    await task
