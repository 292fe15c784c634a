"""The Trainer and Lightning examples, on three real sites of unequal size, beside the same program on pooled rows."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "trainers"
PAUSE = """
import sys, time, torch

def pause(module, _, modes=[False]):
    "Bob's first validation after a step takes longer than a round's deadline."
    if sys.argv[1] == "bob" and module.training != modes[-1] and len(modes) < 3:
        modes.append(module.training)
        time.sleep(0 if module.training else 3)

torch.nn.modules.module.register_module_forward_pre_hook(pause)
"""


def accuracies(folder, script, names):
    def start(name):
        command = [sys.executable, script, name]
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    processes = [start(name) for name in names]
    try:
        outputs = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(names), [errors for _, errors in outputs]
    return [float(text.split()[-1]) for text, _ in outputs]


@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py"])
def test_unequal_sites_end_within_three_points_of_pooled_training(script, sites, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run = sites(["alice", "bob", "carol"])
    shutil.copy(EXAMPLE / "digits.py", run.folder)
    text = (EXAMPLE / script).read_text()
    (run.folder / script).write_text(PAUSE + text)
    lines = [line for line in text.splitlines() if not line.endswith("# Phalanx")]
    (run.folder / "pooled.py").write_text("\n".join(lines))

    [pooled] = accuracies(run.folder, "pooled.py", ["all"])
    shared = accuracies(run.folder, script, run.names)
    print(f"pooled {pooled}, sites {shared}")
    assert pooled > 0.9
    assert min(shared) >= pooled - 0.03 and max(shared) - min(shared) < 0.005
