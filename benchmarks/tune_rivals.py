"""Search a rival's settings in one process: `python benchmarks/tune_rivals.py RUN.toml accuracy=0.96 GRID...`.

A grid is a TOML table whose lists are tried in every combination: '{system = "FedAvgM", local_steps = [100, 300]}'.
The training and the server's arithmetic are real. The seconds are estimates, for time_to_accuracy.py to confirm.
"""

import argparse
import tomllib
from collections.abc import Iterator
from itertools import count, product
from pathlib import Path
from typing import Any

import torch
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from judge import Judge, describe, shortfall
from rival_diloco import outer_optimizer
from rival_flower import arrays, strategy
from rival_site import Rival, Site, assign
from torch import nn

from phalanx.run import runfile

GLANCE_MARGIN = 0.03
"""A model is scored in full only if a few rows put it this near the target."""


def models(rival: Rival, sites: list[Site], start: list[Any]) -> Iterator[list[Any]]:
    """The shared model after each round."""
    model, server = [each.copy() for each in start], strategy(rival, start)
    shared = [nn.Parameter(torch.from_numpy(each)) for each in model]
    outer = outer_optimizer(rival, shared)
    for site in sites:
        site.begin(rival)
    for round in count(1):
        for site in sites:
            assign(site.parameters, model)
            site.train(rival.local_steps)
        if rival.system == "DiLoCo":
            for parameter, *ends in zip(shared, *(site.parameters for site in sites), strict=True):
                parameter.grad = (parameter - torch.stack(ends).mean(dim=0)).detach()
            outer.step()
        else:
            fits = (FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays(s)), s.weight, {}) for s in sites)
            model = parameters_to_ndarrays(server.aggregate_fit(round, [(None, fit) for fit in fits], [])[0])
        yield model


def round_seconds(rival: Rival, size: int, options: argparse.Namespace) -> float:
    # A ring all-reduce sends all but one site's share of the model twice. A Flower site sends the model once.
    copies = 2 * (1 - 1 / options.sites) if rival.system == "DiLoCo" else 1
    return float(rival.local_steps * options.step + copies * 8e-6 * size / options.megabits + options.overhead)


def combinations(grid: str) -> Iterator[dict[str, Any]]:
    table = tomllib.loads(f"grid = {grid}")["grid"]
    for values in product(*(each if isinstance(each, list) else [each] for each in table.values())):
        yield dict(zip(table, values, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_file", type=Path)
    parser.add_argument("target", type=tomllib.loads, help="accuracy=A or loss=L.")
    parser.add_argument("grids", nargs="+")
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--megabits", type=float, default=20)
    parser.add_argument("--step", type=float, required=True, help="Seconds for one step, with all sites running.")
    parser.add_argument("--overhead", type=float, default=0.4, help="Seconds of a round that go on delays.")
    parser.add_argument("--within", type=float, default=60, help="Give up on settings that need more seconds.")
    parser.add_argument("--glance", type=int, default=500, help="Test rows for a first look at each model.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    run = runfile.load(options.run_file, [*options.set, f"network.nodes={options.sites}"])
    sites, judge = [Site(run, index) for index in range(options.sites)], Judge(run)
    start, best = [each.copy() for each in arrays(sites[0])], options.within
    for settings in (each for grid in options.grids for each in combinations(grid)):
        rival, scores, outcome = Rival(**settings), [], "too slow"
        pace = round_seconds(rival, sum(each.nbytes for each in start), options)
        for round, model in zip(range(1, int(best / pace + 1e-9) + 1), models(rival, sites, start), strict=False):
            score = judge.score(model, options.glance)
            if near := shortfall(score, options.target) < GLANCE_MARGIN:
                score = judge.score(model)
            scores.append(("" if near else "~") + describe(score, options.target))
            if shortfall(score, options.target) <= 0:
                best, outcome = round * pace, f"{round} rounds, about {round * pace:.1f} s"
                break
        print(f"{settings}: {outcome}; {' '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
