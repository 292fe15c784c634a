"""The report's charts, as inline SVG whose labels are real text."""

import io
from collections.abc import Sequence

import matplotlib
import networkx as nx
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from phalanx_cluster.report.story import Story

STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
LOOKS = {"alive": "#cfe3d4", "distrusted": "#d1322d", "lost": "#40454c", "agent": "#2a78c7"}


def _canvas(height: float = 3.0) -> Axes:
    matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
    return Figure(figsize=(5.6, height), layout="constrained").subplots()


def _svg(axes: Axes) -> Markup:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup("<svg" + text.getvalue().partition("<svg")[2])  # Matplotlib has escaped every label.


def curves(runs: Sequence[Story], key: str) -> Markup:
    axes = _canvas()
    for run in runs:
        if points := run.curve(key):
            rounds, mean, least, greatest = np.array(points).T * (
                [[1], [100], [100], [100]] if key == "accuracy" else 1
            )
            [line] = axes.plot(rounds, mean, label=f" {run.name}")
            axes.fill_between(rounds, least, greatest, color=line.get_color(), alpha=0.2, linewidth=0)
        for fault in run.summary.get("faults", ()):
            axes.axvline(fault["round"], color=LOOKS["lost"], linestyle=":")
            label = f" {fault['kind']} {', '.join(fault['nodes'])}"
            axes.text(fault["round"], 0.97, label, transform=axes.get_xaxis_transform(), rotation=-90, va="top")
    axes.set(xlabel="round", ylabel="percent" if key == "accuracy" else "", xlim=(0, None))
    if key == "accuracy":
        axes.set_ylim(top=min(100.5, axes.get_ylim()[1]))
    if len(runs) > 1 and axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False)
    return _svg(axes)


def graph(run: Story) -> Markup:
    axes, network = _canvas(), nx.from_dict_of_lists(run.graph)
    places = nx.circular_layout(network)
    lost, distrusted = run.holders("lost", "returned"), run.holders("distrusted", "trusted")
    for one, other in network.edges:
        axes.plot(*np.array([places[one], places[other]]).T, color="#c5c9cf", linewidth=0.6, zorder=0)
    for name, place in places.items():
        axes.scatter(
            place[0],
            place[1],
            s=160,
            color=LOOKS["distrusted" if name in distrusted else "lost" if name in lost else "alive"],
        )
        axes.text(place[0] * 1.3, place[1] * 1.2, name, ha="center", va="center")
    axes.set(xlim=(-2.2, 2.2), ylim=(-1.35, 1.35))
    axes.set_axis_off()
    return _svg(axes)


def verdicts(run: Story) -> Markup:
    axes, final, members = _canvas(max(3.0, 0.14 * len(run.members))), run.final, run.members
    observers = [name for name in members if name in final]
    cut = [[100 * (1 - final[node]["say"].get(peer, np.nan)) for peer in members] for node in observers]
    mesh = axes.pcolormesh(np.array(cut), cmap="Reds", vmin=0, vmax=100, edgecolors="white", linewidth=0.5)
    axes.set_xticks(np.arange(len(members)) + 0.5, members, rotation=45, ha="right")
    axes.set_yticks(np.arange(len(observers)) + 0.5, observers)
    axes.set(ylabel="observer", ylim=(len(observers), 0))
    axes.figure.colorbar(mesh, label="say clipped or removed (%)")
    return _svg(axes)


def membership(run: Story) -> Markup:
    axes = _canvas(max(3.0, 0.14 * len(run.members)))
    for row, name in enumerate(run.members):
        layers = {
            "alive": [(0, run.last_round)],
            "distrusted": run.spans(name, "distrusted", "trusted"),
            "lost": run.spans(name, "suspected", "returned"),
            "agent": run.spans(name, "agent-started", "agent-retired"),
        }
        for look, spans in layers.items():
            half = 0.22 if look == "agent" else 0.4
            axes.broken_barh([(start, end - start) for start, end in spans], (row - half, 2 * half), color=LOOKS[look])
    axes.set_yticks(range(len(run.members)), run.members)
    axes.set(xlabel="round", xlim=(0, run.last_round), ylim=(len(run.members) - 0.5, -0.5))
    handles = [Patch(color=colour, label=look) for look, colour in LOOKS.items()]
    axes.figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    return _svg(axes)


def time_split(run: Story) -> Markup | None:
    """None for a simulation, whose nodes share one clock."""
    timed = {name: run.final[name]["seconds"] for name in run.members if "seconds" in run.final.get(name, ())}
    if not timed:
        return None
    axes, left = _canvas(max(3.0, 0.14 * len(timed))), np.zeros(len(timed))
    for phase, label in (("step", "step and encode"), ("wait", "send and wait"), ("mix", "decode and mix")):
        seconds = np.array([each[phase] for each in timed.values()])
        axes.barh(list(timed), seconds, left=left, label=label)
        left += seconds
    axes.set(xlabel="seconds", ylim=(len(timed) - 0.5, -0.5))
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _svg(axes)
