"""An attacker as a real member. It knows only what it receives, and so works from the round before."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from phalanx.daemon.communicator import Communicator
from phalanx.daemon.hooks import Hooks
from phalanx.learning.task import Task
from phalanx.protocol.work import Step
from phalanx.run.config import Run
from phalanx.training.feeds import Address, Feeds
from phalanx.training.trainer import Trainer
from phalanx_cluster import attacks
from phalanx_cluster.attacks import two_faced
from phalanx_cluster.attacks.scene import Scene


class Liar(Hooks):
    """It lies to each neighbour separately, for itself and for any agent that it hosts."""

    def __init__(self, run: Run) -> None:
        self._run, self._attack, self._honest = run, attacks.find(run), set(run.honest)
        self._poison, self._generator, self._on = attacks.poison_of(run), torch.Generator(), False
        self._notes: dict[str, dict[str, Any]] = defaultdict(dict)
        self._initial: Tensor | None = None
        self._centre: Tensor | None = None

    def task(self, task: Task) -> Task:
        return self._poison.task(task) if self._poison else task

    def begin(self, step: Step) -> None:
        self._on = attacks.is_on(self._run, step)
        if self._poison:
            self._poison.active = self._on

    def attach(self, communicator: Communicator) -> None:
        two_faced.corrupt(communicator.core.closing.board, communicator.core.name)

    def outgoing(self, trainer: Trainer, feeds: Feeds, halves: dict[str, Tensor]) -> dict[Address, Tensor]:
        if not self._attack:
            return super().outgoing(trainer, feeds, halves)
        graph, model = trainer.graph, trainer.learner.model
        if self._initial is None or self._centre is None:
            self._initial = self._centre = model.clone()
            self._generator.manual_seed(hash(tuple(trainer.learner.seed)))
        heard = {name: replica.vector for name, replica in feeds.replicas.items() if name in self._honest}
        centre = torch.stack(list(heard.values())).mean(dim=0) if heard else model.clone()
        uphill = torch.nn.functional.normalize(self._centre - centre, dim=0)
        lies: dict[Address, Tensor] = {}
        for sender, half in halves.items():
            for victim in graph.neighbours[sender]:
                if not self._on:
                    lies[sender, victim] = half
                    continue
                scene = Scene(
                    self._run,
                    own=heard.get(victim, centre),
                    before=self._centre,
                    honest={name: heard[name] for name in graph.neighbours[victim] if name in heard},
                    attackers=[name for name in graph.neighbours[victim] if name not in self._honest] or [sender],
                    weight=graph.weight,
                    uphill=uphill,
                    initial=self._initial,
                    rule=trainer.node.rule,
                    victim=victim,
                    split=trainer.learner.flat.split,
                    notes=self._notes[victim],
                )
                lies[sender, victim] = attacks.messages(self._attack, scene, self._run.attack.noise, self._generator)[0]
        self._centre = centre
        return lies
