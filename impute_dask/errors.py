"""The errors that users see. Each message names the cause and the remedy."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any


class ImputeError(Exception):
    """A failure that retrying the same task would not cure."""

    exit_code = 1


class InputError(ImputeError):
    """Bad usage, recipe or input."""

    exit_code = 2


class RecipeError(InputError):
    """One or more mistakes in a recipe."""


class CheckError(ImputeError):
    """The data failed a check. `result` is what an incremental run published all the same."""

    exit_code = 3

    def __init__(self, message: str, checks: Sequence[Any] = (), result: Any = None) -> None:
        super().__init__(message)
        self.checks, self.result = list(checks), result


def suggest(word: str, choices: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that offers the nearest of the choices; if none is near, `otherwise` or a list."""
    folded = {choice.casefold(): choice for choice in choices}
    word = word.casefold().strip()
    containing = sorted((choice for choice in folded if len(word) > 2 and word in choice), key=len)
    if near := get_close_matches(word, folded, n=1) or containing:
        return f"Did you mean {folded[near[0]]!r}?"
    return otherwise or f"Choose from {quoted_list(folded.values(), most=12)}."


def quoted_list(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name) for name in names[:most]) + more
