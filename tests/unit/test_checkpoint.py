import resource
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from phalanx.errors import PhalanxError
from phalanx.store import checkpoint
from phalanx.store.checkpoint import Checkpoint, Store

OWNER = {"name": "run", "seed": 0, "layout": "abc", "node": "alice"}


def filled(folder, rounds=(1, 2)):
    store = Store(folder, OWNER)
    for round in rounds:
        store.save(Checkpoint(round, {"model": torch.full((50,), float(round))}, {"position": round}))
    return store


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_newest_comes_back_and_two_are_kept(tmp_path):
    loaded = filled(tmp_path, range(5)).load(pytest.fail)
    assert (loaded.round, loaded.values, loaded.tensors["model"].tolist()) == (4, {"position": 4}, [4.0] * 50)
    assert len(contents(tmp_path)) == 2


@given(st.data())
def test_any_damage_falls_back_to_the_one_before_and_says_so(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("checkpoints")
    store, notes = filled(folder), []
    newest = max(folder.iterdir())
    raw = bytearray(newest.read_bytes())
    place = data.draw(st.integers(0, len(raw) - 1))
    raw[place] ^= 0x80
    newest.write_bytes(raw[: data.draw(st.sampled_from([None, place]))])
    assert store.load(notes.append).round == 1
    assert "is damaged" in notes[0]


def test_a_damaged_file_never_displaces_a_whole_one(tmp_path):
    store = filled(tmp_path)
    max(tmp_path.iterdir()).write_bytes(b"")
    store.load(lambda _: None)
    filled(tmp_path, [3])
    max(tmp_path.glob("*.safetensors")).write_bytes(b"")
    assert store.load(lambda _: None).round == 1


def test_when_all_are_damaged_the_node_does_not_silently_start_afresh(tmp_path):
    store = filled(tmp_path)
    for path in tmp_path.iterdir():
        path.write_bytes(b"?")
    with pytest.raises(PhalanxError, match="every checkpoint"):
        store.load(pytest.fail)


@pytest.mark.parametrize(("key", "value"), [("name", "other"), ("seed", 1), ("layout", "xyz"), ("node", "bob")])
def test_another_runs_checkpoint_is_refused_and_left_intact(tmp_path, key, value):
    filled(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(PhalanxError, match=f"another run.*{key}"):
        Store(tmp_path, OWNER | {key: value}).load(pytest.fail)
    assert contents(tmp_path) == before


def test_a_newer_format_is_refused_and_left_intact(tmp_path, monkeypatch):
    store = filled(tmp_path)
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "FORMAT", checkpoint.FORMAT + 1)
        filled(tmp_path, [3])
    before = contents(tmp_path)
    with pytest.raises(PhalanxError, match="upgrade Phalanx"):
        store.load(pytest.fail)
    assert contents(tmp_path) == before


def test_a_write_that_runs_out_of_room_costs_no_earlier_checkpoint(tmp_path):
    store = filled(tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError):
            filled(tmp_path, [3])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    assert store.load(pytest.fail).round == 2
