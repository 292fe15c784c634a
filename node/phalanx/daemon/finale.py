"""The worker's side of the closing: it checks, signs and scores the model, and writes it down with its receipt."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch.nn.parameter import is_lazy

from phalanx.daemon.hooks import Hooks
from phalanx.daemon.logbook import Logbook
from phalanx.errors import PhalanxError
from phalanx.protocol.core import Core
from phalanx.protocol.statements import Scores, Seal, Signed
from phalanx.protocol.work import ENDLESS, Ending, Inspect, Lend, Over, Sealed, Settle, Turn
from phalanx.store import model_file, receipt, results, scores, verdict
from phalanx.store.candidates import Candidates, Frozen
from phalanx.store.folder import Folder
from phalanx.store.ledger import Ledger
from phalanx.store.receipt import Receipt
from phalanx.store.results import Result
from phalanx.store.signing import Keyring
from phalanx.training.trainer import Trainer

SPARE_BYTES = 16 << 20


class Finale:
    """`tell` passes news to the protocol. Without a `folder`, nothing is written."""

    def __init__(
        self,
        trainer: Trainer,
        logbook: Logbook,
        keys: Keyring,
        folder: Folder | None,
        ledger: Ledger | None,
        hooks: Hooks,
        tell: Callable[[Callable[[Core], object]], None],
    ) -> None:
        self.receipt: Receipt | None = None
        """Of the model that the site holds, if others share it."""
        self.stopped = False
        self.file: bytes | None = None
        self.heard: dict[str, Scores] = {}
        self._trainer, self._logbook, self._keys, self._folder = trainer, logbook, keys, folder
        self._hooks, self._tell, self._run, self._name = hooks, tell, trainer.run, trainer.node.name
        self._ledger, self._frozen = ledger, Frozen(trainer)
        self._candidates: Candidates | None = None
        self.failure = "It did not train to the end, and no member that has the final model could be reached."
        """Why there is no receipt."""

    @property
    def file_bytes(self) -> int:
        """A generous bound on any member's model file."""
        learner = self._trainer.learner
        tensors = learner.model, *learner.objective.parameters(), *learner.objective.buffers()
        dense = (each for each in tensors if not is_lazy(each) and not each.is_sparse)
        return 2 * sum(each.numel() * each.element_size() for each in dense) + SPARE_BYTES

    def close(self, trained: bool, next_order: Callable[[], Turn]) -> bool:
        """Take part in the closing. False if the node was stopped before it knew who shares its model."""
        self._hooks.phase(ENDLESS, "vote")
        if trained and self._trainer.guard.holds_sound_model():
            self._candidates = Candidates(self._trainer, results.origin(self._run, self._trainer.learner), self._frozen)
        elif trained:
            self.failure = verdict.ALL_DIVERGED
        holding, sealed = self._candidates.holding if self._candidates else None, False
        self._tell(lambda core: core.begin_closing(holding))
        while True:
            match order := next_order():
                case Inspect():
                    self._inspect(order)
                case Settle():
                    self._sign(order)
                case Sealed():
                    self._keep(order)
                    self._share_scores()
                    sealed = True
                case Over():
                    self.heard = order.scores
                    return True
                case Ending():
                    self.stopped = True
                    return sealed

    def lend(self, order: Lend) -> None:
        self._hooks.phase(ENDLESS, "lend")
        data = self._candidates.lend(order.want) if self._candidates else b""
        self._tell(lambda core: core.closing.handover.lend(order.member, order.want.model, data))

    def save(self, state: results.State, bytes_sent: int) -> Result:
        """The results come before the last checkpoint, which a full disk can do without."""
        logbook, folder = self._logbook, self._folder
        epsilon = self._epsilon() if logbook.started or state != "stopped" else None
        result = logbook.result(self._trainer, state, epsilon, bytes_sent)
        if state != "stopped":
            result = self._judge(result)
        if folder and result.verdict:
            if result.verdict == "failed":
                results.write_failure(folder.path, self._trainer.learner)
            results.write(folder.path, result)
        if folder and (logbook.started or result.model):
            saved = folder.close(logbook.trained, logbook.position)
            if not saved and not result.verdict:
                raise PhalanxError(f"cannot write a checkpoint in {folder.path}; it will resume from an earlier one")
        return result

    def earlier_result(self, copy: Path | None) -> Result | None:
        """The result of a run that needs no training here, because this site or the one in `copy` has finished it."""
        if not self._folder:
            return None
        if result := results.finished(self._folder.path, self._run):
            return result
        if copy:
            self._take(copy)
        else:
            with suppress(PhalanxError, OSError):  # The node may have died between its receipt and its result.
                self._take(self._folder.path / results.MODEL)
        return self.save("finished", 0) if self.receipt else None

    def stored(self) -> tuple[tuple[str, bytes] | None, list[Signed]]:
        """The hash and bytes of the folder's model, and its seals. An earlier release's model has none to hand out."""
        assert self._folder
        with suppress(PhalanxError):
            signed = receipt.check(model := self._folder.path / results.MODEL, self._run, self._keys)
            return (signed.model, model.read_bytes()), signed.signed
        return None, []

    def _take(self, model: Path) -> None:
        """Raises PhalanxError unless the model's receipt vouches for it."""
        self._keep(Sealed(model.read_bytes(), receipt.check(model, self._run, self._keys).signed))

    def _epsilon(self) -> float | None:
        return self._ledger.close() if self._ledger else None

    def _judge(self, result: Result) -> Result:
        """`result`, with the verdict and the scores of all sites."""
        if not self.receipt:
            return results.conclude(result, verdict.Judgement("failed", [self.failure]), {}, self._name)
        seals, distrusted = self.receipt.seals, self._trainer.node.distrusted
        remarks = verdict.interruptions(seals) + verdict.other_settings(seals, self._run.digest)
        result = replace(result, model=self.receipt.model, run_file=self._run.digest, signers=[*seals], remarks=remarks)
        heard = {site: self.heard.get(site, Scores()) for site in seals if site not in distrusted}
        return results.conclude(result, verdict.judge(self._run.members, seals, self._name), heard, self._name)

    def _inspect(self, order: Inspect) -> None:
        if order.candidate:
            accepted = self._candidates is not None and self._candidates.inspect(order.model, order.data)
        else:
            accepted = hashlib.sha256(order.data).hexdigest() == order.model
        self._tell(lambda core: core.closing.inspected(accepted))

    def _sign(self, order: Settle) -> None:
        assert self._candidates
        logbook, privacy = self._logbook, self._run.privacy
        logbook.note_agreed()
        self._hooks.phase(ENDLESS, "sign")
        self.file = file = self._candidates.settle(order.model, order.extras)
        (rounds, steps), epsilon = logbook.extent, self._epsilon()
        seal = Seal(
            model=hashlib.sha256(file).hexdigest(),
            run_file=self._run.digest,
            rounds=rounds,
            steps=steps,
            epsilon=epsilon if epsilon is None or math.isfinite(epsilon) else 1e99,
            delta=privacy.delta if privacy else None,
            gaps=logbook.gaps(self._trainer),
        )
        self._tell(lambda core: core.closing.seal(seal, file))

    def _keep(self, order: Sealed) -> None:
        if not order.file:
            return
        learner, signed = self._trainer.learner, receipt.of(order.seals)
        judgement = verdict.judge(self._run.members, signed.seals)
        if judgement.verdict == "failed":
            self.failure = judgement.findings[0]
            return
        if order.file is not self.file:
            model_file.install(learner, order.file)
            self._logbook.note_agreed()
        self.file, self.receipt = order.file, signed
        if self._folder:
            self._write(self._folder, order.file, signed)

    def _write(self, folder: Folder, file: bytes, signed: Receipt) -> None:
        learner, path = self._trainer.learner, folder.path / results.MODEL
        contents = model_file.Contents(learner, results.origin(self._run, learner))
        folder.forget_neighbours()
        (folder.path / results.UNFINISHED).unlink(missing_ok=True)
        for last in (False, True):
            try:
                contents.write(path, file)
                return receipt.write(receipt.beside(path), signed, self._name, self._keys)
            except OSError as error:
                if last:
                    raise PhalanxError(
                        f"cannot write the model in {folder.path}: {error.strerror}. Make room, then run this again "
                        "while another site runs with --stay, or with --from and a copy of another site's folder"
                    ) from None
                folder.make_room()
        return None

    def _share_scores(self) -> None:
        self._hooks.phase(ENDLESS, "score")
        score = self._logbook.final_score(self._trainer)
        told = scores.told(self._run, score) if self.receipt else Scores()
        self._tell(lambda core: core.closing.board.post(told))
