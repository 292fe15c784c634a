"""A transformer of 85M parameters on one GPU: three sites beside a plain loop that takes all their steps.

python benchmarks/gpu.py FOLDER_WITH_INPUT_TXT [STEPS]
"""

import sys
import time
from pathlib import Path

import torch
from harness import summary
from shakespeare_task import build
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import phalanx

SITES, BATCH = 3, 32
OPTIONS = {"lr": 3e-4, "context": 128, "width": 768, "layers": 12}


def plain(data: str, steps: int) -> tuple[float, float]:
    """The seconds, and the test loss, with every site's batch in each step."""
    task = build(phalanx.NodeInfo("pooled", 0, 1), data, **OPTIONS)  # type: ignore[arg-type]
    assert task.optimizer and isinstance(task.train, TensorDataset) and isinstance(task.test, TensorDataset)
    model, (text, targets) = task.model.cuda(), task.train.tensors
    optimizer, start = torch.optim.AdamW(model.parameters(), lr=OPTIONS["lr"]), time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        for rows in torch.randint(len(text), (SITES, BATCH)):
            (cross_entropy(model(text[rows].cuda()), targets[rows].cuda()) / SITES).backward()
        optimizer.step()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return seconds, float(cross_entropy(model(task.test.tensors[0].cuda()), task.test.tensors[1].cuda()))


def main() -> None:
    data, steps = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 300
    options = [f"task.options.{key}={value}" for key, value in (OPTIONS | {"data": Path(data).resolve()}).items()]
    run = f"steps={steps}", f"network.nodes={SITES}", f"training.batch_size={BATCH}", f"training.evaluate_every={2**30}"
    result = summary(Path(__file__).with_name("shakespeare.toml"), *run, *options)
    print({key: value for key, value in result.items() if len(str(value)) < 400})
    print("A plain loop: {:.1f} s, loss {:.3f}".format(*plain(data, steps)))


if __name__ == "__main__":
    main()
