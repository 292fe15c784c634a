"""When a node that has fallen behind its neighbours jumps to their round, and when it adopts their model."""

from collections.abc import Sequence


def target(ahead: Sequence[int], live: int, liars: int, starting: bool, was_away: bool) -> int | None:
    """The round to jump to, from the rounds of those among the `live` neighbours that are ahead.

    It takes more of them than can be liars, and as a rule more than one. Where the node has no more neighbours than
    that, all of them together will do if it knows of a reason to be behind.
    """
    witnesses = max(2, liars + 1)
    if len(ahead) == live and (starting or (was_away and not liars)):
        witnesses = min(witnesses, live)
    return sorted(ahead)[-witnesses] if len(ahead) >= witnesses > 0 else None


def adopts(missed: int, trained_apart: int) -> bool:
    """Whether the node's own model is worth less than its neighbours', after it has missed that many rounds.

    The two sides of a partition have each learned something, and merge through the rule instead.
    """
    return missed > trained_apart


def explain(missed: int) -> str:
    return f"it was {missed} rounds behind, so its neighbours' model replaces its own"
