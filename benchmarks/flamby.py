"""FLamby's heart benchmark (du Terrail and others), in the simulator: `python benchmarks/flamby.py HEART`.

HEART holds the four processed files of the UCI heart disease data, by Janosi, Steinbrunn, Pfisterer and Detrano.
"""

import argparse
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import TensorDataset

import phalanx
from phalanx.run.config import Run
from phalanx_cluster.simulator.runner import simulate

SITES = ("cleveland", "hungarian", "switzerland", "va")
EXCHANGES, MIXING_ROUNDS = 15, 2


def build(node: phalanx.NodeInfo, folder: str) -> phalanx.Task:
    table = np.genfromtxt(Path(folder) / f"processed.{SITES[node.index]}.data", delimiter=",")[:, [*range(10), 13]]
    table = table[~np.isnan(table).any(axis=1)]
    levels = table[:, [2]] == [2, 3, 4], table[:, [6]] == [1, 2]
    inputs, labels = np.hstack([table[:, [0, 1, 3, 4, 5, 7, 8, 9]], *levels]), (table[:, -1] > 0).astype(int)
    strata = labels if np.bincount(labels).min() > 2 else None
    parts = train_test_split(
        np.arange(len(labels)), train_size=0.66, test_size=1 - 0.66, random_state=43, stratify=strata
    )
    inputs = (inputs - inputs[parts[0]].mean(axis=0)) / (inputs[parts[0]].std(axis=0, ddof=1) + 1e-9)
    train, test = (TensorDataset(torch.tensor(inputs[rows]).float(), torch.tensor(labels[rows])) for rows in parts)
    return phalanx.Task(nn.Linear(13, 2), train, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heart")
    parser.add_argument("--lr", type=float, nargs="+", default=[0.1, 0.01, 0.001], help="FLamby's is the last.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for lr in options.lr:
        for weights in ("rows", "equal"):
            document = {
                "rounds": EXCHANGES - MIXING_ROUNDS,
                "task": {"name": f"{__file__}:build", "options": {"folder": options.heart}},
                "training": {"local_steps": 100, "batch_size": 4, "lr": lr},
                "aggregation": {"weights": weights},
            }
            summaries = [simulate(Run.model_validate(document | {"seed": seed})).summary() for seed in range(42, 47)]
            scores = [fmean(node["accuracy"] for node in each["nodes"].values()) for each in summaries]
            print(f"lr {lr}, {weights}: {fmean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})", flush=True)


if __name__ == "__main__":
    main()
