"""Accuracy against rounds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from phalanx_cluster.experiments.grid import Outcome

Panel = Mapping[str, Sequence[Outcome]]
"""For each line, its runs, one per seed."""


def draw(path: Path, title: str, panels: Mapping[str, Panel], loss_at: int | None = None) -> None:
    figure = Figure(figsize=(1.5 + 3.6 * len(panels), 3.6), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axis, (name, lines) in zip(axes, panels.items(), strict=True):
        for index, (label, outcomes) in enumerate(lines.items()):
            rounds, accuracy = np.mean([outcome.curve for outcome in outcomes], axis=0).T
            axis.plot(rounds, accuracy, "k--" if index == 0 else "-", label=label)
        if loss_at is not None:
            axis.axvline(loss_at, color="grey", linestyle=":", label="peer lost")
        axis.set(title=name, xlabel="round")
        axis.grid(alpha=0.3)
    axes[0].set_ylabel("test accuracy (%)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
