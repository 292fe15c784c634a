"""What real sites hold after a run, and what they can do with it."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

from phalanx import PhalanxError, load_state
from phalanx.commands.verify import verify
from phalanx.protocol.statements import canonical
from phalanx.run import runfile
from phalanx.store.signing import Keyring
from phalanx.transport import identity
from tests import ending_tasks
from tests.commands import Command, phalanx
from tests.support import TASKS, Sites, wait_for

NAMES = ["alice", "bob", "carol"]
BLOBS = f'rounds = 60\ntask.name = "{TASKS}:blobs"\ntraining.lr = 0.5\n'


def start(run, name, *arguments, **options):
    return Command("run", run.path, "--as", name, *arguments, **options)


def result(run, name):
    return json.loads((run.out(name) / "result.json").read_text())


def model(run, name):
    return (run.out(name) / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Three sites with 4,000, 30 and 10 test rows, and what each printed. Bob's files are in other places."""
    text = f'rounds = 60\ntask.name = "{ending_tasks.__file__}:unequal"\ntraining.compare_alone = true\n'
    run = Sites(tmp_path_factory.mktemp("finished"), NAMES, text)
    elsewhere = shutil.copytree(run.folder, run.folder / "elsewhere")
    shutil.copy(ending_tasks.__file__, elsewhere)
    own = ["--out", run.out("bob"), "--set", "task.name=ending_tasks.py:unequal", "--data", elsewhere / "rows"]
    commands = [start(run, "alice"), Command("run", elsewhere / "run.toml", "--as", "bob", *own), start(run, "carol")]
    run.said = dict(zip(NAMES, (each.wait() for each in commands), strict=True))
    yield run
    run.close()


def test_a_clean_run_leaves_one_signed_file_and_each_sites_own_parts_beside_it(finished):
    assert len({model(finished, name) for name in NAMES}) == 1
    for index, name in enumerate(NAMES):
        assert finished.said[name].status == 0 and finished.said[name].last_line.startswith("Verdict: complete.")
        path = finished.out(name) / "model.safetensors"
        assert "same" in load_file(path) and "site" not in load_file(path) and load_state(path)["site"] == index
    done = phalanx("verify", finished.out("bob"), "--run", finished.path)
    assert done.status == 0 and "3 of 3 members signed" in done.last_line and "other settings" not in done.output


def test_the_whole_is_the_saved_models_score_on_the_pooled_rows(finished):
    saved = ending_tasks.Counting().eval()
    saved.load_state_dict(load_state(finished.out("alice") / "model.safetensors"))
    right = [
        saved(inputs).argmax(1) == labels for inputs, labels in (ending_tasks.held_out(i).tensors for i in range(3))
    ]
    # Carol's ten rows are too few to share, so only she counts them.
    for name, shared in ("alice", right[:2]), ("carol", right):
        overall = result(finished, name)["overall"]
        assert overall["accuracy"] == pytest.approx(torch.cat(shared).double().mean().item(), abs=1e-12)
        assert overall["metrics"]["errors"] == pytest.approx(1 - overall["accuracy"])
    assert result(finished, "alice")["sites"]["carol"]["rows"] == 0
    for shown in finished.said["alice"].output, phalanx("status", finished.out("alice")).output:
        assert all(words in shown for words in ("4,030", "not shared", "AUROC", "recall of well", "Verdict: complete"))
    phalanx("report", finished.out("alice"))
    page = (finished.out("alice") / "report.html").read_text()
    assert "&lt;i&gt;ill" in page and "<i>" not in page and "the site trains alone" in page


def flip_a_byte(folder, receipt, run):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "model.safetensors").write_bytes(data)


def forge(folder, receipt, run):
    """Alice signs for Bob with a new key, lists that key, and signs the receipt again."""
    key, certificate = identity.generate("bob", folder)
    seal, receipt["certificates"]["bob"] = receipt["seals"][1], certificate.read_text()
    seal["signature"] = Keyring({}, key.read_bytes()).sign(canonical(seal["statement"])).hex()
    del receipt["signature"]
    receipt["signature"] = Keyring({}, (run.folder / "keys" / "alice.key").read_bytes()).sign(canonical(receipt)).hex()


@pytest.mark.parametrize(
    ("tamper", "overrides", "cause"),
    [
        (flip_a_byte, [], "not the model that was signed"),
        (forge, [], "bob's signature"),
        (lambda _, receipt, __: receipt["seals"].pop(), [], "taken out"),
        (lambda _, receipt, __: receipt["seals"].clear(), [], "taken out"),
        (lambda _, receipt, __: receipt["seals"][2].pop("signature"), [], "damaged"),
        (lambda _, receipt, __: receipt["seals"][2]["statement"]["body"].update(rounds=61), [], "carol's signature"),
        (lambda *_: None, ["seed=1"], "another run's"),
        (lambda *_: None, ["training.lr=0.2"], "another run's"),
    ],
    ids=["byte", "forged", "missing", "none", "unsigned", "reworded", "seed", "settings"],
)
def test_verify_fails(finished, tmp_path, tamper, overrides, cause):
    folder = shutil.copytree(finished.out("alice"), tmp_path / "copy")
    receipt = json.loads((folder / "receipt.json").read_text())
    tamper(folder, receipt, finished)
    (folder / "receipt.json").write_text(json.dumps(receipt))
    with pytest.raises(PhalanxError, match=cause):
        next(verify(folder, runfile.load(finished.path, overrides)))


def test_export_writes_what_the_name_says(finished, tmp_path):
    source = finished.out("bob")
    assert "neither" in phalanx("export", source, "--out", tmp_path / "model.pt").output
    assert "add --run" in phalanx("export", source, "--out", tmp_path / "model.onnx").output
    assert not list(tmp_path.iterdir())
    assert phalanx("export", source, "--out", tmp_path / "ours.safetensors").status == 0
    assert phalanx("verify", tmp_path / "ours.safetensors", "--run", finished.path).status == 0
    assert phalanx("export", source, "--out", tmp_path / "model.onnx", "--run", finished.path).status == 0
    saved, rows = ending_tasks.Counting().eval(), ending_tasks.held_out(1).tensors[0]
    saved.load_state_dict(load_state(source / "model.safetensors"))
    [outputs] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": rows.numpy()})
    np.testing.assert_allclose(outputs, saved(rows).detach(), atol=1e-5)


def test_a_site_that_missed_the_end_fails_and_can_then_get_the_model(sites):
    run = sites([*NAMES, "dave"], BLOBS + "network = { patience = 1, round_timeout = 1 }\n")
    alice, bob = start(run, "alice"), start(run, "bob")
    assert alice.wait().status == bob.wait().status == 0
    assert "carol was missing from round 0" in " ".join(result(run, "alice")["findings"])

    alone = start(run, "carol").wait()
    assert (
        alone.status == 1 and alone.last_line.startswith("Verdict: failed") and "no neighbour for 1 s" in alone.output
    )
    assert phalanx("export", run.out("carol"), "--out", run.folder / "untrained.safetensors").status == 1
    assert phalanx("status", run.out("carol")).status == 1

    staying = start(run, "bob", "--stay")
    wait_for(lambda: "Verdict" in staying.output)
    fetched = start(run, "carol", "--set", "network.patience=60").wait()
    staying.process.terminate()
    copied = start(run, "dave", "--from", shutil.copytree(run.out("alice"), run.folder / "copy")).wait()
    assert staying.wait().status == 0
    for name, done in ("carol", fetched), ("dave", copied):
        assert done.status == 0 and done.last_line.startswith("Verdict: partial") and name in done.last_line
        assert model(run, name) == model(run, "alice") and result(run, name)["score"]["accuracy"] > 0.9
        assert phalanx("verify", run.out(name), "--run", run.path).status == 0


def test_a_disk_that_is_too_full_for_the_last_checkpoint_still_gets_the_model(sites):
    run = sites(NAMES, BLOBS + "task.options.hidden = 2000\n")  # A model has 88 kB, and a checkpoint twice that.
    limits = {"alice": None, "bob": 120_000, "carol": 60_000}
    _, bob, carol = (each.wait() for each in [start(run, name, file_size=size) for name, size in limits.items()])
    assert bob.status == 0 and "checkpoint-failed" in bob.output and model(run, "bob") == model(run, "alice")
    assert carol.status == 1 and "cannot write the model" in carol.last_line and "--from" in carol.last_line
    assert not (run.out("carol") / "model.safetensors").exists()


def test_withdrawal_works_after_a_run_however_it_ended(sites):
    run = sites(NAMES, BLOBS)
    stopped = [start(run, name, "--set", "rounds=100000") for name in NAMES]
    wait_for(lambda: all(any(run.out(name).glob("memory/*.safetensors")) for name in NAMES))
    assert "already running" in phalanx("forget", run.path, "--as", "alice").output
    for each in stopped:
        each.process.terminate()
    rounds = max(int(each.wait().last_line.split()[3].rstrip(".")) for each in stopped) + 20
    assert phalanx("forget", run.path, "--as", "alice").status == 0
    assert [(run.out(name) / "memory").exists() for name in NAMES] == [False, True, True]

    alice, *others = (start(run, name, "--set", f"rounds={rounds}", *["--stay"] * (name == "alice")) for name in NAMES)
    assert [each.wait().status for each in others] == [0, 0]
    wait_for(lambda: "Verdict" in alice.output)
    assert not any((run.out(name) / "memory").exists() for name in NAMES)
    left = phalanx("leave", run.path, "--as", "carol", "--set", f"rounds={rounds}")
    assert left.status == 0 and "(bob)" in left.output and "carol left" in alice.output
    alice.process.terminate()
    assert alice.wait().status == 0
