"""The two kinds of expected failure: the operator's mistakes and a peer's."""

from collections.abc import Iterable
from difflib import get_close_matches


class PhalanxError(Exception):
    """Something that the operator can fix. Commands print the message, with no traceback."""


class Violation(Exception):
    """A peer broke the protocol. It costs that peer its link, and never stops this node."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The entry of `known`, which must not be empty, that `word` most resembles."""
    return get_close_matches(word.lower(), list(known), n=1, cutoff=0)[0]


def unknown(what: str, word: str, known: Iterable[str]) -> PhalanxError:
    """The error for a name that is not in a registry."""
    names = list(known)
    return PhalanxError(
        f"unknown {what} {word!r}; did you mean {nearest(word, names)!r}? (choices: {', '.join(names)})"
    )
