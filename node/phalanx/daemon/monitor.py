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

from phalanx.daemon.communicator import Communicator
from phalanx.daemon.progress import Progress
from phalanx.errors import PhalanxError
from phalanx.protocol.core import Core
from phalanx.protocol.membership import State
from phalanx.protocol.messages import Goodbye
from phalanx.protocol.work import ENDLESS
from phalanx.store import lock, results
from phalanx.store.results import Result

SECONDS = 1.0


def snapshot(communicator: Communicator) -> dict[str, Any]:
    core, barrier, progress = communicator.core, communicator.core.barrier, communicator.progress
    neighbours, cadence = {}, core.course.cadence
    for name in barrier.neighbours:
        source, (mixed, clipped, removed) = barrier.sources[name], progress.tally[name]
        heard = source.inbox.newest >= 0 and barrier.alive(source)
        neighbours[name] = {
            "state": core.membership[name].state.value,
            "lag": max(0, barrier.round - source.inbox.newest) if heard else None,
            "waited_seconds": core.membership[name].waited,
            "mixed": mixed,
            "clipped": clipped,
            "removed": removed,
            "say": progress.say.get(name),
            "distrusted": name in progress.distrusted,
            "agent_at": core.name if name in progress.agents else source.member if source.member != name else None,
            "trouble": communicator.links.trouble.get(name),
        }
    return {
        "node": core.name,
        "state": _state(core),
        "round": progress.round,
        "rounds": core.horizon.round if core.horizon.round < ENDLESS and not cadence else None,
        "step": progress.done if cadence else None,
        "steps": cadence and cadence.steps,
        "cadence": cadence and cadence.choice and cadence.choice.model_dump(),
        "seconds_left": progress.seconds_left,
        "waiting_for": core.awaited,
        "accuracy": progress.score.accuracy,
        "loss": progress.score.loss,
        "rounds_per_second": progress.rounds_per_second,
        "bytes_sent": communicator.links.bytes_sent,
        "seconds": progress.seconds,
        "neighbours": neighbours,
    }


def _state(core: Core) -> str:
    if core.closing.begun:
        return "closing"
    return "starting" if not core.started else "training" if core.barrier.alone_since is None else "alone"


class Monitor(Collector):
    """`start` and `close` are for the event loop."""

    def __init__(self, communicator: Communicator, folder: Path) -> None:
        self._communicator, self._folder = communicator, folder
        self._latest = snapshot(communicator)
        self._outcome: dict[str, Any] = {}
        self._closing = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None

    def serve_metrics(self, address: str) -> None:
        """`address` is HOST:PORT, or a port on loopback."""
        host, _, port = address.rpartition(":")
        registry = CollectorRegistry()
        registry.register(self)
        try:
            start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
        except (OSError, ValueError, OverflowError) as error:
            raise PhalanxError(f"cannot serve metrics on {address}: {error}") from None

    def start(self) -> None:
        self._watching = asyncio.create_task(self._watch())

    def conclude(self, result: Result) -> None:
        """Any thread may call it."""
        told = results.as_json(result)
        shown = {key: told[key] for key in ("state", "verdict", "findings", "model", "sites", "overall", "classes")}
        self._outcome = (
            shown | {"waiting_for": [], "accuracy": result.score.accuracy, "loss": result.score.loss}
            if result.verdict
            else {"state": result.state}
        )

    async def close(self, progress: Progress) -> None:
        self._closing.set()
        if self._watching:
            await self._watching
        self._communicator.progress = progress
        self._latest = snapshot(self._communicator) | {"state": "failed", "waiting_for": []} | self._outcome
        self._write()

    async def _watch(self) -> None:
        """Keep status.json fresh, and notice `phalanx leave`."""
        while not self._closing.is_set():
            self._latest = snapshot(self._communicator) | self._outcome
            await asyncio.to_thread(self._write)
            if lock.has_left(self._folder):
                self._communicator.stop(Goodbye.LEAVING)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), SECONDS)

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
        waits = CounterMetricFamily("phalanx_neighbour_waited_seconds", "Time spent waiting for it.", labels=["peer"])
        verdicts = CounterMetricFamily("phalanx_verdicts", "Rounds, by what the rule did.", labels=["peer", "verdict"])
        for peer, each in now["neighbours"].items():
            for state in State:
                states.add_metric([peer, state.value], float(each["state"] == state.value))
            for family, key in ((lags, "lag"), (says, "say"), (waits, "waited_seconds")):
                if each[key] is not None:
                    family.add_metric([peer], each[key])
            for verdict in ("mixed", "clipped", "removed"):
                verdicts.add_metric([peer, verdict], each[verdict])
        yield from (phases, states, lags, says, waits, verdicts)
