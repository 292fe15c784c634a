"""What `phalanx run` says when a run is over."""

import sys
from pathlib import Path

from phalanx.daemon.hooks import Hooks
from phalanx.store import lock, results, scores, wording
from phalanx.store.results import Result


class Announcer(Hooks):
    def __init__(self, folder: Path, stays: bool) -> None:
        self._folder, self.stays = folder, stays

    def concluded(self, result: Result) -> None:
        if result.epsilon is not None:
            print(f"Privacy spent so far: ε = {result.epsilon:.3g}")
        if result.budget_spent_at is not None:
            print(f"The budget ran out, so this site's rows were not trained on from round {result.budget_spent_at}.")
        if result.state == "stopped" and lock.has_left(self._folder):
            print(f"Left the run at round {result.round}.")
        elif result.state == "stopped":
            print(f"Stopped at round {result.round}. The same command resumes from there.")
        elif result.verdict == "failed":
            self._failure(result)
        else:
            self._success(result)
        sys.stdout.flush()

    def _failure(self, result: Result) -> None:
        weights = self._folder / results.UNFINISHED
        print(f"There is no finished model. The weights of round {result.round} are in {weights}")
        if result.state == "diverged":
            print(f"After changing the run file, move {self._folder} away or choose another --out.")
        else:
            print("The same command resumes. If others have finished, add --from and a copy of one of their folders.")
        sys.stdout.flush()
        print(wording.last_line("failed", result.findings, None), file=sys.stderr)

    def _success(self, result: Result) -> None:
        length = f"{result.steps} steps in {result.round} rounds" if result.steps else f"{result.round} rounds"
        opening = (
            f"Finished {length}" if result.site in result.signers or not result.signers else "Took the others' model"
        )
        print(f"{opening}. The model is {self._folder / results.MODEL}")
        for line in *wording.score_lines(result.sites, result.overall, result.classes), *result.remarks:
            print(line)
        if result.alone and (gain := scores.gain(scores.of(result.score), scores.of(result.alone))):
            print(gain)
        if result.verdict:
            print(wording.last_line(result.verdict, result.findings, result.model))
