"""Which model a site votes for next, given the votes of the last ballot.

A majority carries. Without one, the sites follow a leader, and the lead passes on every second ballot. An honest
leader does not move while it leads, so honest sites come together under it, and a majority then keeps them together.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)

REIGN = 2
MOST_LEADERS = 8


def most_ballots(liars: int) -> int:
    """Enough for one leader more than can lie, and for one that dies."""
    return 1 + REIGN * min(MOST_LEADERS, liars + 2)


def preferences(name: str, votes: Mapping[str, T], members: Sequence[str], number: int) -> list[T]:
    """What site `name` should try to vote for after ballot `number`, best first. It ends with its own vote."""
    start = number // REIGN % len(members)
    order = [site for site in (*members[start:], *members[:start]) if site in votes]
    choices = [votes[site] for site in order]
    if order[0] != name:
        choices = [choice for choice, count in Counter(choices).items() if 2 * count > len(votes)] + choices
    return list(dict.fromkeys(choices[: choices.index(votes[name]) + 1]))
