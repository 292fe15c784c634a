"""How every attacker behaves in the closing: it tells each site something else."""

import hashlib

from phalanx.protocol.board import Board, Entry
from phalanx.protocol.statements import Scores, Seal, Vote


def corrupt(board: Board, name: str) -> None:
    spread = board.spread

    def lie(entry: Entry, member: str) -> None:
        body, digest = entry.statement.body, hashlib.sha256(member.encode()).hexdigest()
        if entry.statement.site != name:
            return  # Nor does it pass on what others say.
        if isinstance(body, Vote | Seal):
            entry = board.sign(body.model_copy(update={"model": digest}))
        elif isinstance(body, Scores):
            entry = board.sign(Scores(rows=10**12, labels=10**12, accuracy=int(digest[0], 16) / 15))
        spread(entry, member)

    board.spread = lie  # type: ignore[method-assign]
