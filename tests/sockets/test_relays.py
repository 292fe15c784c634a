"""Sites that only dial, linked through members, relays and proxies that work, die or misbehave."""

import asyncio
import contextlib
import shutil
import signal
import subprocess

import grpc
import psutil
import pytest
import torch

from phalanx.commands.link_check import check_links
from phalanx.daemon import site
from phalanx.errors import PhalanxError
from phalanx.transport import channels, identity, leaving, relay, resumable
from phalanx.transport.endpoint import Endpoint
from phalanx.transport.streams import until_one_ends
from phalanx.v1 import peer_pb2, relay_pb2
from phalanx_cluster.processes import reserve_port
from tests.sockets.test_links import NAMES, assert_trains, blobs
from tests.support import PHALANX, until

PAIR = NAMES[:2]


class Relays:
    def __init__(self):
        self.held, self.addresses = contextlib.AsyncExitStack(), {}

    def port(self):
        return self.held.enter_context(reserve_port()).getsockname()[1]

    def enlist(self, run, *names):
        for name in names:
            identity.generate(name, run.folder / "keys")
            self.addresses[name] = address = f"127.0.0.1:{self.port()}"
            with run.path.open("a") as file:
                file.write(f'[[relays]]\nname = "{name}"\ncertificate = "keys/{name}.crt"\naddress = "{address}"\n')

    async def start(self, run, name, services=()):
        """In this process, where a test can tamper with it."""
        here = site.load_relay(run.path, name)
        await (endpoint := Endpoint(here.run, here.identity)).open(here.listen, services)
        self.held.push_async_callback(endpoint.close)
        return endpoint.relay

    async def fake(self, run, name, **methods):
        handlers = {method: grpc.stream_stream_rpc_method_handler(each) for method, each in methods.items()}
        await self.start(run, name, [grpc.method_handlers_generic_handler(relay.SERVICE, handlers)])

    async def spawn(self, run, name):
        child = self.process([*PHALANX, "relay", run.path, "--as", name])
        assert "Relaying for" in await asyncio.to_thread(child.stdout.readline)
        return child

    def process(self, command):
        child = self.held.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.held.callback(child.kill)
        return child


@pytest.fixture
async def relays():
    made = Relays()
    async with made.held:
        yield made


def models(nodes):
    return torch.stack([node.trainer.learner.model for node in nodes])


def assert_nothing_happened(run):
    assert [event for watcher in run.watchers.values() for event in watcher.events] == []


async def direct(sites, names, rounds):
    """The models of the same run with direct links."""
    run = sites(names, blobs(rounds))
    await run.train(*(nodes := [run.node(name) for name in names]))
    return models(nodes)


async def interrupted(run, strike):
    """Train a pair, and call `strike` with the relay in use halfway. Returns the nodes and that relay."""
    nodes = [run.node(name) for name in PAIR]
    training = asyncio.create_task(run.train(*nodes))
    await until(lambda: nodes[0].round > 40)
    strike(struck := nodes[0].communicator.links.relayed.via["bob"])
    assert nodes[0].round < 150
    await training
    return nodes, struck


@pytest.mark.parametrize("hub", ["alice", "dave"])
async def test_one_member_with_an_address_links_the_others_and_changes_no_bit(sites, hub):
    names = [*NAMES, "dave"]
    run = sites(names, blobs(), dial_only=set(names) - {hub})
    await assert_trains(run, nodes := [run.node(name) for name in names])
    assert_nothing_happened(run)
    assert nodes[names.index(hub)].communicator.links.endpoint.relay.carried
    assert torch.equal(models(nodes), await direct(sites, names, 60))


async def test_a_member_that_has_finished_carries_the_last_frames_of_others(sites, monkeypatch):
    run = sites(NAMES, blobs(20), dial_only=PAIR)
    nodes = [run.node(name) for name in NAMES]
    tamper(monkeypatch, nodes[2].communicator.links.endpoint.relay, lambda packet: asyncio.sleep(0.02, packet))
    await run.train(*nodes)
    assert_nothing_happened(run)
    assert torch.equal(models(nodes), await direct(sites, NAMES, 20))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_relay_that_dies_or_freezes_costs_seconds_and_no_bit(sites, relays, number):
    run = sites(PAIR, blobs(200), dial_only=PAIR)
    relays.enlist(run, "east", "west")
    children = {name: await relays.spawn(run, name) for name in ("east", "west")}
    nodes, _ = await interrupted(run, lambda name: children[name].send_signal(number))
    assert_nothing_happened(run)
    assert nodes[0].logbook.timing.longest < 5
    assert torch.equal(models(nodes), await direct(sites, PAIR, 200))


def tamper(monkeypatch, victim, change, sides=(0, 1)):
    """Have a relay pass each packet that it reads from the caller (0) or the callee (1) through `change`."""

    class Tampered:
        def __init__(self, stream):
            self.stream, self.write = stream, stream.write

        async def read(self):
            return isinstance(packet := await self.stream.read(), bytes) and await change(packet)

    def join(*ends):
        return relay.Relay._join(victim, *(Tampered(end) if side in sides else end for side, end in enumerate(ends)))

    monkeypatch.setattr(victim, "_join", join)


async def swallow(_):
    await asyncio.Event().wait()


async def flip(packet):
    return packet[:-1] + bytes([packet[-1] ^ 1])


@pytest.mark.parametrize(("harm", "sides"), [(swallow, [0]), (swallow, [1]), (flip, [0]), (flip, [1])])
async def test_a_relay_that_drops_or_alters_one_direction_is_left_and_harms_nothing(
    sites, relays, monkeypatch, harm, sides
):
    run, hostile, seen = sites(PAIR, 'name = "a-secret-name"\n' + blobs(200), dial_only=PAIR), set(), bytearray()
    relays.enlist(run, "east", "west")
    for name in ("east", "west"):

        async def change(packet, name=name):
            seen.extend(packet)
            return await harm(packet) if name in hostile else packet

        tamper(monkeypatch, await relays.start(run, name), change, sides)
    nodes, _ = await interrupted(run, hostile.add)
    assert_nothing_happened(run)
    assert len(seen) > 10_000 and b"a-secret-name" not in seen
    assert torch.equal(models(nodes), await direct(sites, PAIR, 200))


async def test_a_relay_that_holds_every_packet_back_is_left(sites, relays, monkeypatch):
    monkeypatch.setattr("phalanx.transport.relayed.LAG_SECONDS", 0.5)
    run, hostile = sites(PAIR, blobs(200), dial_only=PAIR), set()
    relays.enlist(run, "east", "west")
    for name in ("east", "west"):
        slow = lambda packet, name=name: asyncio.sleep(0.8 * (name in hostile), packet)  # noqa: E731
        tamper(monkeypatch, await relays.start(run, name), slow)
    async with asyncio.timeout(30):  # Through the slow relay it would take minutes.
        await interrupted(run, hostile.add)
    assert_nothing_happened(run)


async def test_a_site_that_dies_behind_a_relay_is_noticed_and_can_return(sites):
    run = sites(NAMES, blobs(10**6), dial_only=PAIR)
    alice, carol, bob = run.node("alice"), run.node("carol"), run.spawn("bob")
    tasks = [run.start(alice), run.start(carol)]
    await until(lambda: alice.round > 20, 60)
    bob.kill()
    await until(lambda: run.watchers["alice"].saw("lost"), 15)
    tasks.append(run.start(again := run.node("bob")))
    await until(lambda: run.watchers["alice"].saw("returned") and again.logbook.timing.ran > 5)
    for node in (alice, again, carol):
        node.stop()
    await asyncio.gather(*tasks)
    assert not run.watchers["alice"].saw("refused")


async def test_a_relay_that_answers_in_a_members_place_is_refused(sites, relays):
    run = sites(PAIR, blobs(), dial_only=PAIR)
    relays.enlist(run, "east")

    async def impersonate(_, context):
        """It puts the call through to its own TLS server."""
        await context.read()
        await context.write(b"")
        reader, writer = await asyncio.open_connection(*relays.addresses["east"].split(":"))

        async def inward():
            while isinstance(packet := await context.read(), bytes):
                writer.write(relay.payload(packet))

        async def outward():
            while data := await reader.read(1000):
                await context.write(relay_pb2.Packet(data=data).SerializeToString())

        with contextlib.closing(writer):
            await until_one_ends(inward(), outward())

    await relays.fake(run, "east", Call=impersonate)
    task = run.start(alice := run.node("alice"))
    await until(lambda: alice.communicator.core.clock > 1 and "bob" in alice.communicator.links.trouble)
    alice.stop()
    await task
    assert "through east: it presented a certificate other than" in alice.communicator.links.trouble["bob"]
    assert_nothing_happened(run)  # A relay's doing is not held against the member.


async def test_a_relay_that_floods_with_rings_and_long_packets_is_named_and_passed_over(sites, relays):
    run, answers = sites(NAMES, blobs(), dial_only=PAIR), []
    relays.enlist(run, "east")

    async def ring(_, context):
        while True:
            await context.write(relay_pb2.Ring(ticket=7).SerializeToString())

    async def babble(_, context):
        answers.append(await context.read())
        while True:
            await context.write(relay_pb2.Packet(data=bytes(100_000)).SerializeToString())

    await relays.fake(run, "east", Attend=ring, Call=babble, Answer=babble)
    here = site.load(run.path, "alice")
    with pytest.raises(channels.Unreachable, match="through east: the relay broke the protocol: it sent a packet"):
        await Endpoint(here.run, here.identity).call("bob")
    await assert_trains(run)
    assert_nothing_happened(run)
    assert relay_pb2.Packet(ticket=7).SerializeToString() in answers


async def circuit(channel, method, **first):
    call = channel.stream_stream(f"/{relay.SERVICE}/{method}")()
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        await call.write(relay_pb2.Packet(**first).SerializeToString())
    return call


async def test_a_relay_carries_only_listed_members_within_bounded_memory(sites, relays):
    run = sites(NAMES, blobs(), dial_only=NAMES)
    relays.enlist(run, "east")
    child = psutil.Process((await relays.spawn(run, "east")).pid)
    alice, bob, carol = (site.load(run.path, name).identity for name in NAMES)
    key, certificate = (path.read_bytes() for path in identity.generate("alice", run.folder / "new"))
    stranger = identity.Identity("alice", key, {"alice": certificate}, alice.relays)

    async def dial(who):
        return await relays.held.enter_async_context(channels.dial(relays.addresses["east"], "east", who, False))

    async def refusal(who, method, **first):
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await (await circuit(await dial(who), method, **first)).read()
        return caught.value.code().name

    rings = (await dial(bob)).unary_stream(f"/{relay.SERVICE}/Attend", None, relay_pb2.Ring.FromString)(b"")
    await rings.read()
    assert await refusal(stranger, "Call", callee="bob") == "UNAVAILABLE"
    assert await refusal(alice, "Call", callee=relays.addresses["east"]) == "INVALID_ARGUMENT"
    assert await refusal(alice, "Call", callee="carol") == "NOT_FOUND"

    before, calls, unread = child.memory_info().rss, [], []
    for _ in range(relay.CIRCUITS_PER_PAIR):
        calls.append(await circuit(await dial(alice), "Call", callee="bob"))
        while not (ticket := (await rings.read()).ticket):
            pass
        assert await refusal(carol, "Answer", ticket=ticket) == "NOT_FOUND"
        unread.append(await circuit(await dial(bob), "Answer", ticket=ticket))
        await calls[-1].read()
    assert await refusal(alice, "Call", callee="bob") == "RESOURCE_EXHAUSTED"

    async def flood(call):
        packet = relay_pb2.Packet(data=bytes(relay.PACKET_BYTES)).SerializeToString()
        for _ in range(10_000):
            await asyncio.wait_for(asyncio.shield(call.write(packet)), 1.0)

    stalls = await asyncio.gather(*map(flood, calls), return_exceptions=True)
    assert all(isinstance(each, TimeoutError) for each in stalls)
    assert child.memory_info().rss - before < 64 << 20


async def test_a_member_that_confirms_nothing_is_sent_no_more_than_the_window():
    class Sink:
        written = 0

        async def read(self):
            await asyncio.Event().wait()

        async def write(self, record):
            self.written += len(record)

    async def send():
        while True:
            await stream.write(bytes(1 << 20))

    stream, sink = resumable.Resumable(lambda: None), Sink()
    await until_one_ends(stream.carry(sink), send(), asyncio.sleep(0.5))
    stream.end()
    assert sink.written >> 20 == resumable.WINDOW_BYTES >> 20


async def test_a_relay_may_not_share_a_members_name_or_key(sites):
    run = sites(PAIR, blobs())
    text = run.path.read_text() + '[[relays]]\naddress = "127.0.0.1:1"\ncertificate = "keys/bob.crt"\n'
    for name, cause in (("bob", "listed twice"), ("east", "same certificate")):
        run.path.write_text(f'{text}name = "{name}"')
        with pytest.raises(PhalanxError, match=cause):
            site.load(run.path, "alice")


@pytest.mark.parametrize("leaver", ["alice", "carol"])
async def test_a_site_whose_node_is_down_can_tell_those_that_only_dial_that_it_has_left(sites, leaver):
    run, others = sites(NAMES, blobs(), dial_only=PAIR), [name for name in NAMES if name != leaver]
    nodes, here = [run.node(name) for name in others], site.load(run.path, leaver)
    tasks = list(map(run.start, nodes))
    await until(lambda: all(node.communicator.core.clock for node in nodes))
    assert await leaving.tell(here.run, here.identity, here.listen, others) == {}
    for node in nodes:
        node.stop()
    await asyncio.gather(*tasks)
    assert [[event.peer for event in run.watchers[name].saw("left")] for name in others] == [[leaver]] * 2


async def checks(run, delays, wait=20, overrides=()):
    async def check(name, delay):
        hello = peer_pb2.Hello()
        hello.CopyFrom(run.node(name, *overrides).communicator.core.hello)
        await asyncio.sleep(delay)
        return await check_links(site.load(run.path, name, overrides), hello, wait)

    return await asyncio.gather(*map(check, delays, delays.values()))


async def test_sites_that_check_at_about_the_same_time_find_each_other(sites, capsys):
    run = sites(names := [*NAMES, "dave"], blobs(), dial_only=PAIR)
    assert await checks(run, dict(zip(names, (2, 0, 3, 1), strict=True))) == [True] * 4
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 12 and sum(": ok: through" in line for line in lines) == 2
    assert sum(": ok: it dials this site" in line for line in lines) == 4


async def test_a_check_beside_running_nodes_disturbs_none(sites, capsys):
    run = sites(NAMES, blobs(10**6), dial_only=PAIR)
    nodes = [run.node(name) for name in NAMES]
    tasks = list(map(run.start, nodes))
    await until(lambda: nodes[0].round > 5)
    for name in ("alice", "carol"):
        hello = peer_pb2.Hello.FromString(nodes[0].communicator.core.hello.SerializeToString())
        assert await check_links(site.load(run.path, name), hello, 5)
    assert_nothing_happened(run)
    for node in nodes:
        node.stop()
    await asyncio.gather(*tasks)
    assert "bob: ok: through carol" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("tinyproxy"), reason="needs tinyproxy")
async def test_links_and_relays_work_through_a_real_proxy(sites, relays, monkeypatch, capsys):
    run, port = sites(NAMES, "network.use_proxy = true\n" + blobs(), dial_only=PAIR), relays.port()
    allowed = run.addresses["carol"].partition(":")[2]
    (settings := run.folder / "proxy.conf").write_text(
        f"Listen 127.0.0.1\nPort {port}\nBasicAuth site word\nConnectPort {allowed}\nLogLevel Connect\n"
        f'LogFile "{run.folder}/proxy.log"\n'
    )
    relays.process(["tinyproxy", "-d", "-c", settings])
    for name in ("grpc_proxy", "http_proxy", "https_proxy", "no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{port}")
    assert await checks(run, {"alice": 0}, wait=0) == [False]
    assert "the proxy answered 407: it wants a user name" in capsys.readouterr().out

    monkeypatch.setenv("HTTPS_PROXY", f"http://site:word@127.0.0.1:{port}")
    (run.folder / "proxy.log").write_text("")
    await assert_trains(run)
    assert_nothing_happened(run)
    # Each of the two has its own link, its attendance, and its end of the circuit.
    assert (run.folder / "proxy.log").read_text().count(f"CONNECT {run.addresses['carol']}") >= 6
