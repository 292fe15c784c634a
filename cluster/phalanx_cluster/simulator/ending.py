"""The closing of a simulated run. The sites take one model by the same test as real ones, but have no keys to sign."""

import hashlib
from typing import NamedTuple

from phalanx.protocol.messages import Want
from phalanx.protocol.statements import Seal
from phalanx.protocol.work import Event
from phalanx.store import results, verdict
from phalanx.store.attendance import Attendance
from phalanx.store.candidates import Candidates, Frozen
from phalanx.store.verdict import Judgement
from phalanx_cluster.record import Record
from phalanx_cluster.simulator.world import World


class Outcome(NamedTuple):
    judgement: Judgement
    file: bytes = b""
    seals: dict[str, Seal] = {}


def close(world: World, record: Record, names: list[str]) -> dict[str, Outcome]:
    trainers = {name: world.seats[name].trainer for name in names}
    sound = {
        name: Candidates(each, results.origin(world.run, each.learner), Frozen(each))
        for name, each in trainers.items()
        if each.guard.holds_sound_model()
    }
    outcomes = dict.fromkeys(names, Outcome(Judgement("failed", [verdict.ALL_DIVERGED])))
    for leader, group in _groups(world, sound).items():
        extras = frozenset.intersection(*(sound[name].holding.extras for name in group))
        [file] = {sound[name].settle(sound[leader].holding.model, extras) for name in group}
        seals = {name: _seal(world, record, name, hashlib.sha256(file).hexdigest()) for name in group}
        outcomes |= {name: Outcome(verdict.judge(world.run.members, seals, name), file, seals) for name in group}
    return outcomes


def _groups(world: World, sites: dict[str, Candidates]) -> dict[str, list[str]]:
    """The sites that take each leader's model."""
    groups: dict[str, list[str]] = {}
    for name, own in sites.items():
        for leader, group in groups.items():
            model = sites[leader].holding.model
            if not world.plan.hidden(name, leader) and own.inspect(
                model, sites[leader].lend(Want(model, own.holding.frozen))
            ):
                group.append(name)
                break
        else:
            groups[name] = [name]
    return groups


def _seal(world: World, record: Record, name: str, model: str) -> Seal:
    run, attendance, rounds = world.run, Attendance(name), world.horizon.own
    for each in record.events:
        if each["node"] == name:
            position = world.positions.get(each["round"], run.steps) if run.steps else each["round"]
            attendance.note(Event(each["round"], each["kind"], each["peer"], each["reason"]), position)
    end = run.steps or world.horizon.round
    if world.seats[name].trainer.guard.astray:
        attendance.begin(name, "diverged", end - 1)
    return Seal(model=model, run_file=run.digest, rounds=rounds, steps=run.steps, gaps=attendance.gaps(end))
