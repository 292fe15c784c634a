"""What each fault costs on real processes: `python benchmarks/faults.py TEN_NODES.toml`."""

import sys
from pathlib import Path
from statistics import fmean, median

from harness import faults, summary

CASES: dict[str, list[str]] = {
    "no fault": [],
    **{
        f"kill in {phase}": [faults({"kind": "kill", "node": "node-3", "round": 100, "phase": phase})]
        for phase in ("step", "send", "wait", "mix")
    },
    "five killed, two at once": [
        faults(*({"kind": "kill", "node": f"node-{i}", "round": r} for i, r in enumerate((50, 50, 100, 150, 200))))
    ],
    "freeze": [faults({"kind": "freeze", "node": "node-3", "round": 100})],
    "freeze on a ring": [faults({"kind": "freeze", "node": "node-3", "round": 100}), "network.topology=ring"],
    "10× slower": [faults({"kind": "slow", "node": "node-3", "round": 20, "factor": 10})],
    "halves apart for 130 rounds": [
        faults({"kind": "partition", "nodes": [f"node-{i}" for i in range(5)], "round": 100, "rounds": 130})
    ],
    "three apart for 130 rounds": [
        faults({"kind": "partition", "nodes": [f"node-{i}" for i in range(3)], "round": 100, "rounds": 130})
    ],
    "restart at once": [faults({"kind": "restart", "node": "node-3", "round": 200})],
    "restart after 100 rounds": [faults({"kind": "restart", "node": "node-3", "round": 200, "rounds": 100})],
}


def main(run_file: Path, *overrides: str) -> None:
    print("| Fault | Finished | Accuracy | Recall of 3 | Rounds/s | Longest round | Suspected or late |")
    print("|---|---|---|---|---|---|---|")
    for case, settings in CASES.items():
        run = summary(run_file, *settings, *overrides)
        assert len(run["faults"]) >= bool(settings), "the fault did not fire"
        finished = [node for node in run["nodes"].values() if node["state"] == "finished"]
        blamed = {event["peer"] for event in run["events"] if event["kind"] in ("suspected", "late")}
        print(
            f"| {case} | {len(finished)} | {run['accuracy']['mean']:.1%} "
            f"| {fmean(node['recall']['3'] for node in finished):.0%} "
            f"| {median(node['rounds_per_second'] for node in finished):.0f} "
            f"| {run['longest_round_seconds']:.2f} s | {blamed.pop() if len(blamed) == 1 else len(blamed)} |",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
