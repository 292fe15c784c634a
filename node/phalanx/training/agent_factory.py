"""One node's duty to its neighbours: remember them, and make an agent for one that is lost."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from phalanx.aggregation.rule import Neighbour, Rule, Verdicts
from phalanx.fillin import head, poster, prototype, will
from phalanx.fillin.evidence import Evidence, Trace, Unfit
from phalanx.fillin.memory import Memory, Window
from phalanx.learning import algorithms, batches, copies
from phalanx.learning.learner import Learner
from phalanx.protocol import hosts
from phalanx.run.config import Run
from phalanx.run.topology import Topology
from phalanx.training.participant import Participant

METHODS: dict[str, Callable[[Evidence], tuple[Tensor, Tensor]]] = {
    "prototype": prototype.synthesise,
    "will": will.execute,
    "ibe": poster.ibe,
    "dlg": poster.dlg,
    "cpl": poster.cpl,
    "random": poster.random,
}
FROM_LAST_MESSAGE = {"ibe", "dlg", "cpl", "last"}
SAMPLE_ROWS = 512
WILL_ROWS = 4096


class Still(Learner):
    """The agent of the `last` method: it sends the lost peer's last model for ever."""

    def descend(self) -> None:
        self.loss = 0.0

    def mix(self, rule: Rule, neighbours: Sequence[Neighbour]) -> Verdicts:
        return {}


class AgentFactory:
    def __init__(self, run: Run, graph: Topology, node: Participant) -> None:
        self._run, self._graph, self._node, self.method = run, graph, node, run.fill_in.method
        refusers = run.refusers
        # If not all fit in memory, keep those whose agents this node is likeliest to host.
        peers = sorted(
            set(node.neighbours) - refusers, key=lambda peer: (hosts.order(graph, peer).index(node.name), peer)
        )
        latest = self.method in FROM_LAST_MESSAGE
        needed = latest or self.method == "prototype"
        self.memory = Memory(
            node.learner, peers if needed else [], run.fill_in.memory_mb * 1e6, latest, graph.step_scale
        )
        self._wills: dict[str, bytes] = {}
        self._refusers, self._excluded = refusers, set[str]()
        self._changed = False

    def unfit(self) -> frozenset[str]:
        """The members for which this node will neither host nor accept an agent, and whose word it does not take."""
        node = self._node
        return frozenset(self._excluded.union(node.distrusted, filter(None, node.unsound)))

    def exclude(self, peer: str) -> None:
        """Never fill in for `peer`, and erase what is remembered of it."""
        self._changed |= peer not in self._excluded
        self._excluded.add(peer)
        self._wills.pop(peer, None)
        self.memory.erase(peer)

    def excluded(self) -> list[str]:
        return sorted(self._excluded.union(filter(None, self._node.unsound)))

    def remember(self, round: int, halves: Mapping[str, Tensor]) -> None:
        self._changed |= self.memory.record(round, halves, self._node.unsent)

    def will(self) -> bytes | None:
        """What this node deposits with its neighbours, if anything."""
        if self.method != "will" or self._node.name in self._refusers:
            return None
        return will.write(self._node.learner.sample(WILL_ROWS))

    def inherit(self, peer: str, text: bytes) -> None:
        if (
            text
            and self.method == "will"
            and peer in self._node.neighbours
            and peer not in self.unfit() | self._refusers
        ):
            self._wills[peer], self._changed = text, True

    def prepare(self, peer: str) -> Callable[[], Learner]:
        """A job that makes `peer`'s agent or raises Unfit. It shares nothing that training changes."""
        host, run = self._node.learner, self._run
        if isinstance(host.task.train, TensorDataset) and not len(host.task.train):
            raise Unfit("join was given no `loss` and `sample`")
        self._changed |= self.method in FROM_LAST_MESSAGE
        task = copies.of_task(host)
        seed = (run.seed, run.members.index(peer), 1)
        traces = [
            Trace(
                each.model.clone(),
                each.gradients[peer].clone(),
                each.counts[peer],
                each.first_round == 0 and not run.privacy,  # Clipping hides a gradient's length.
                each.own_length,
            )
            for each in self.memory.about(peer)
        ]
        learner = (Still if self.method == "last" else algorithms.in_place)(task, run.training, seed)
        generator = torch.Generator().manual_seed(hash(seed))
        known = (name for name in sorted(self._node.present - {peer}) if self.memory.about(name))
        survivors = [[window.gradients[name] for window in self.memory.about(name)] for name in known]
        rows, twins = host.sample(SAMPLE_ROWS), not self._graph.outside(self._node.name, peer)
        evidence = Evidence(learner, traces, survivors, rows, twins, self._wills.get(peer), generator)
        return lambda: self._synthesise(evidence)

    def _synthesise(self, evidence: Evidence) -> Learner:
        learner = evidence.learner
        if self.method == "last":
            learner.x.copy_(learner.h.copy_(poster.last_model(evidence)))
            return learner
        try:
            if self.method == "prototype" and (agent := head.make_agent(evidence)):
                return agent
            inputs, targets = METHODS[self.method](evidence)
        except (RuntimeError, ValueError, IndexError) as error:
            # A user's model need not be twice differentiable, nor accept made-up inputs.
            raise Unfit(f"the model cannot be inverted ({str(error).splitlines()[0][:120]})") from None
        if not inputs.isfinite().all() or not targets.isfinite().all():
            raise Unfit("the synthetic data is not finite")
        learner.task = replace(learner.task, train=batches.as_data(evidence.batch(inputs, targets)))
        learner.seek(0)
        return learner

    def wake(self, learner: Learner) -> Learner:
        """An agent starts from its host's model of the moment, so that it has no distance to make up."""
        if not isinstance(learner, Still):
            learner.model.copy_(self._node.learner.model)
            learner.flat.dormant.clear()  # The user's code unfreezes only the host's layers, so the agent's follow.
        return learner

    def unsaved(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """All that is remembered, if it has changed since the last call. The tensors will not change."""
        if not self._changed or self.memory.filling:
            return None
        self._changed = False
        tensors = {
            f"will/{peer}": torch.frombuffer(bytearray(text), dtype=torch.uint8) for peer, text in self._wills.items()
        }
        for index, window in enumerate(self.memory.windows):
            tensors[f"model/{index}"] = window.model
            tensors |= {f"gradient/{index}/{peer}": gradient for peer, gradient in window.gradients.items()}
        windows = [[each.first_round, each.rounds, each.own_length, dict(each.counts)] for each in self.memory.windows]
        return tensors, {"windows": windows, "barred": self.excluded()}

    def restore(self, tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> None:
        device, memory = self._node.learner.model.device, self.memory
        self._wills = {name[5:]: data.numpy().tobytes() for name, data in tensors.items() if name.startswith("will/")}
        windows = []
        for index, (first_round, rounds, own_length, counts) in enumerate(values["windows"]):
            gradients = {peer: tensors[f"gradient/{index}/{peer}"].to(device) for peer in counts}
            model = tensors[f"model/{index}"].to(device)
            windows.append(Window(first_round, model, rounds, gradients, counts, own_length))
        memory.restore(windows)
        self._excluded.update(values["barred"])
        known = {peer for window in memory.windows for peer in window.counts} | self._wills.keys()
        for peer in known - (set(self._node.neighbours) - self._refusers - self._excluded):
            self._changed = True
            self._wills.pop(peer, None)
            memory.erase(peer)
