"""SIGKILL in the middle of writing a checkpoint. KILLS=200 runs the full set."""

import os
import subprocess
import sys

KILLS = int(os.environ.get("KILLS", "20"))

# It runs in a process of its own, because this one has used gRPC and must not fork.
SCRIPT = """
import os, random, signal, sys, time
from pathlib import Path
import torch
from phalanx.store.checkpoint import Checkpoint, Store

torch.set_num_threads(1)
folder, kills, rng = Path(sys.argv[1]), int(sys.argv[2]), random.Random(0)
store, round, mid_write = Store(folder, {"name": "run"}), 0, 0
save = lambda round: store.save(Checkpoint(round, {"model": torch.full((500_000,), float(round))}, {}))
save(0)
while mid_write < kills:
    if not (writer := os.fork()):
        while True:
            save(round := round + 1)
    time.sleep(rng.uniform(0.002, 0.03))
    os.kill(writer, signal.SIGKILL)
    assert os.waitpid(writer, 0)[1] == signal.SIGKILL
    mid_write += any(folder.glob(".*"))
    loaded = store.load(sys.exit)
    assert loaded.round >= round and (loaded.tensors["model"] == loaded.round).all()
    round = loaded.round
print(mid_write, round)
"""


def test_every_kill_during_a_write_resumes_from_a_whole_checkpoint(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path, str(KILLS)], timeout=300)
    mid_write, round = map(int, output.split())
    assert mid_write == KILLS and round > 0
    assert len(list(tmp_path.iterdir())) <= 3
