"""Operating a site: check, status, metrics, health, reports and changes of membership."""

import asyncio
import json
import re
import urllib.request

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from phalanx.daemon import site
from phalanx.transport import identity
from phalanx_cluster.processes import reserve_port
from tests.support import TASKS, cluster, phalanx, until, wait_for

RUN = f'rounds = 1000000\ntask.name = "{TASKS}:blobs"\ntraining.evaluate_every = 20\n'


async def test_check_gives_each_kind_of_failed_link_its_own_diagnosis(sites):

    names = ["me", "fine", "down", "rekeyed", "strict", "reseeded", "wider", "hidden"]
    run = sites(names, RUN, dial_only=["me", "hidden"])
    text = run.path.read_text()
    for name, changed in (("rekeyed", "rekeyed"), ("strict", "me")):
        identity.generate(changed, run.folder / "new")
        (run.folder / f"{name}.toml").write_text(text.replace(f"keys/{changed}.crt", f"new/{changed}.crt"))
    nodes = [run.node("fine"), run.node("reseeded", "seed=1"), run.node("wider", "task.options.hidden=9")]
    nodes += [run.node(name, path=run.folder / f"{name}.toml") for name in ("rekeyed", "strict")]
    tasks = list(map(run.start, nodes))
    done = await asyncio.to_thread(phalanx, "check", run.path, "--as", "me", "--wait", 0)
    for node in nodes:
        node.stop()
    await asyncio.gather(*tasks)
    lines = dict(line.split(": ", 1) for line in done.stdout.splitlines())
    assert done.returncode == 1 and lines["fine"].startswith("ok")
    for name, cause in {
        "down": "connection was refused",
        "rekeyed": "presented a certificate other than",
        "strict": "does not accept our certificate",
        "reseeded": "its seed is 1",
        "wider": "different model",
        "hidden": "through fine: it has not dialled there",
    }.items():
        assert lines[name].startswith("FAILED") and cause in lines[name]
    assert not any(event.peer == "me" for watcher in run.watchers.values() for event in watcher.events)


def test_a_running_site_shows_itself_in_status_metrics_health_and_tensorboard(sites):
    run = sites(["alice", "bob"], RUN + "telemetry.tensorboard = true\n")
    with reserve_port() as holder:
        port = holder.getsockname()[1]
        alice, _ = run.spawn("alice", "--metrics", port), run.spawn("bob")
        path = run.out("alice") / "status.json"
        wait_for(lambda: path.exists() and json.loads(path.read_text())["accuracy"])

    shown = phalanx("status", run.path, "--as", "alice")
    assert shown.returncode == 0 and re.search(r"alice: training, round \d+.*bob +alive", shown.stdout, re.DOTALL)

    page = (
        urllib.request.build_opener(urllib.request.ProxyHandler({}))
        .open(f"http://127.0.0.1:{port}/metrics")
        .read()
        .decode()
    )
    samples = {
        (each.name, *each.labels.values()): each.value
        for family in text_string_to_metric_families(page)
        for each in family.samples
    }
    assert samples["phalanx_round",] >= 20 and samples["phalanx_neighbour_state", "bob", "alive"] == 1

    bob = site.load(run.path, "bob").identity
    credentials = grpc.ssl_channel_credentials(bob.certificates["alice"], bob.key, bob.certificates["bob"])
    options = [("grpc.ssl_target_name_override", "phalanx"), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(run.addresses["alice"], credentials, options) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
        assert answer.status == answer.SERVING
        assert "phalanx.v1.Peer" in ProtoReflectionDescriptorDatabase(channel).get_services()

    alice.terminate()
    assert alice.wait(30) == 0 and phalanx("status", run.out("alice")).returncode == 1
    assert EventAccumulator(str(run.out("alice") / "tensorboard")).Reload().Scalars("accuracy")[0].step == 20
    assert phalanx("report", run.out("alice")).returncode == 0


async def test_replacing_a_key_and_swapping_a_site_lose_no_training(sites):
    run = sites(["a", "b", "c", "d", "e"], RUN)
    top, *entries = run.path.read_text().split("\n[[peers]]")
    identity.generate("c", run.folder / "new")

    def publish(revision, members):
        text = "\n[[peers]]".join(
            [f"revision = {revision}\n{top}", *(entries["abcde".index(name)] for name in members)]
        )
        run.path.write_text(text.replace("keys/c", "new/c") if revision else text)

    publish(0, "abcd")
    nodes = {name: run.node(name) for name in "abcd"}
    tasks = {name: run.start(node) for name, node in nodes.items()}

    async def stop(name):
        nodes[name].stop()
        return (await tasks.pop(name)).round

    await until(lambda: nodes["a"].round > 100)
    publish(1, "abce")
    for name in "abce":
        stopped_at = await stop(name) if name in tasks else 0
        nodes[name] = run.node(name)
        assert nodes[name].round == stopped_at
        tasks[name] = run.start(nodes[name])
        await until(lambda name=name: nodes[name].logbook.timing.ran > 20)
    await stop("d")
    await until(lambda: nodes["a"].trainer.node.present == {"b", "c", "e"} and nodes["e"].round > nodes["a"].round - 3)
    for name in "abce":
        await stop(name)
    assert nodes["a"].logbook.score.accuracy > 0.9


def test_a_report_compares_runs_and_keeps_names_as_text(tmp_path):
    for name in ("first", "second"):
        cluster(tmp_path / name, "rounds = 40", command="simulate")
    odd = (tmp_path / "second" / "out").rename(tmp_path / "<img src=x onerror=alert(1)> $x$")
    assert phalanx("report", tmp_path / "first" / "out", odd, "--out", tmp_path / "both.html").returncode == 0
    page = (tmp_path / "both.html").read_text()
    assert "<img" not in page and "&lt;img src=x onerror=alert(1)&gt; $x$</text>" in page
    assert page.count("Membership and agents") == 2 and not re.search(r'(src|href)="http', page)
