"""A running node as operators see it: status.json for `phalanx status`, and the same figures for Prometheus."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from phalanx.daemon.node import Node
from phalanx.errors import PhalanxError
from phalanx.protocol.membership import State
from phalanx.protocol.messages import Goodbye
from phalanx.store import lock

SECONDS = 1.0


def snapshot(node: Node) -> dict[str, Any]:
    """For the event loop."""
    rounds, participant = node.exchange.rounds, node.trainer.node
    neighbours = {}
    for name in rounds.neighbours:
        source, (mixed, clipped, removed) = rounds.sources[name], participant.tally[name]
        neighbours[name] = {
            "state": rounds.membership[name].state.value,
            "lag": max(0, rounds.round - source.inbox.newest)
            if source.inbox.newest >= 0 and rounds.alive(source)
            else None,
            "mixed": mixed,
            "clipped": clipped,
            "removed": removed,
            "say": participant.say.get(name),
            "distrusted": name in participant.distrusted,
            "agent_at": node.name
            if name in node.trainer.agents.running
            else source.member
            if source.member != name
            else None,
            "trouble": node.exchange.links.trouble.get(name),
        }
    return {
        "node": node.name,
        "state": "starting" if not rounds.started else "training" if rounds.alone_since is None else "alone",
        "round": min(node.round, node.config.rounds),
        "rounds": node.config.rounds,
        "accuracy": node.score.accuracy,
        "loss": node.score.loss,
        "rounds_per_second": node.timing.rounds_per_second,
        "bytes_sent": node.exchange.links.bytes_sent,
        "seconds": dict(node.timing.phases),
        "neighbours": neighbours,
    }


class Monitor(Collector):
    def __init__(self, node: Node, folder: Path) -> None:
        self._node, self._folder = node, folder
        self._latest = snapshot(node)

    def serve_metrics(self, address: str) -> None:
        """`address` is HOST:PORT, or a port on loopback."""
        host, _, port = address.rpartition(":")
        registry = CollectorRegistry()
        registry.register(self)
        try:
            start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
        except (OSError, ValueError, OverflowError) as error:
            raise PhalanxError(f"cannot serve metrics on {address}: {error}") from None

    async def watch(self) -> None:
        """Keep status.json fresh, and notice `phalanx leave`."""
        while True:
            self._latest = snapshot(self._node)
            await asyncio.to_thread(self._write)
            if lock.has_left(self._folder):
                self._node.exchange.stop(Goodbye.LEAVING)
            await asyncio.sleep(SECONDS)

    def close(self, state: str) -> None:
        self._latest = snapshot(self._node) | {"state": state}
        self._write()

    def _write(self) -> None:
        # Not synced to disk: it is stale within a second anyway.
        with contextlib.suppress(OSError):
            scratch = self._folder / f".{lock.STATUS}"
            scratch.write_text(json.dumps(self._latest))
            scratch.replace(self._folder / lock.STATUS)

    def collect(self) -> Iterator[Metric]:
        now = self._latest
        yield GaugeMetricFamily("phalanx_round", "The round that the node is in.", now["round"])
        yield CounterMetricFamily("phalanx_sent_bytes", "Bytes of messages sent.", now["bytes_sent"])
        if now["accuracy"] is not None:
            yield GaugeMetricFamily("phalanx_test_accuracy_ratio", "At the last evaluation.", now["accuracy"])
        if now["loss"] is not None:
            yield GaugeMetricFamily("phalanx_test_loss", "At the last evaluation.", now["loss"])
        phases = CounterMetricFamily("phalanx_phase_seconds", "Time in each phase of the round.", labels=["phase"])
        for phase, seconds in now["seconds"].items():
            phases.add_metric([phase], seconds)
        states = GaugeMetricFamily(
            "phalanx_neighbour_state", "1 for the state that it is in.", labels=["peer", "state"]
        )
        lags = GaugeMetricFamily("phalanx_neighbour_lag_rounds", "The age of its newest frame.", labels=["peer"])
        says = GaugeMetricFamily("phalanx_neighbour_say_ratio", "How much the rule has lately kept.", labels=["peer"])
        verdicts = CounterMetricFamily("phalanx_verdicts", "Rounds, by what the rule did.", labels=["peer", "verdict"])
        for peer, each in now["neighbours"].items():
            for state in State:
                states.add_metric([peer, state.value], float(each["state"] == state.value))
            for family, key in ((lags, "lag"), (says, "say")):
                if each[key] is not None:
                    family.add_metric([peer], each[key])
            for verdict in ("mixed", "clipped", "removed"):
                verdicts.add_metric([peer, verdict], each[verdict])
        yield from (phases, states, lags, says, verdicts)
