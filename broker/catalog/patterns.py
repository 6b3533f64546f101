"""Matches users' regular expressions with limits on time and size.

A match can time out, which is not deterministic, so the catalog's state machine never makes one.
"""

import math
from contextlib import suppress

import regex

from broker.catalog import pcre
from broker.model.errors import BrokerError, InvalidRequestError

MAX_PATTERN_CHARACTERS = 4096
MAX_UNROLLED_CHARACTERS = 200_000

# These are processor time, so a busy host does not cause timeouts. Matches take microseconds.
MATCH_TIMEOUT_S = 0.001
RETRY_TIMEOUT_S = 0.01
REDUCED_TIMEOUT_S = 0.00005
MAX_RETRIES = 10

_VERBOSE_FLAG = regex.compile(r"\(\?[a-zA-Z0-9]*x[a-zA-Z0-9-]*[:)]")
_COUNTED_REPEAT = regex.compile(r"(?<=(?P<before>.))\{0*(?P<least>\d{1,12})[\d,]*\}", regex.DOTALL)


class Pattern:
    """Compiles a user's PCRE pattern, and matches names against it with a timeout."""

    def __init__(self, text: str) -> None:
        """Raises BrokerError for a pattern that is malformed, or too costly to compile."""
        self.text = text
        self._retries = 0
        if len(text) > MAX_PATTERN_CHARACTERS:
            raise _invalid(text, f"it is longer than {MAX_PATTERN_CHARACTERS} characters")
        translated = pcre.translate(text)
        try:
            compiled = _compile(translated)
        except ValueError as error:
            if translated == text or not suits_first_release(text):
                raise _invalid(text, str(error)) from None
            compiled = _compile(text)  # A catalog may hold it, so it keeps the meaning that it had.
        self._search = compiled.search

    def search(self, name: str) -> bool | None:
        """Return whether the name matches, or None on a timeout.

        A pattern that often times out gets a shorter timeout.
        """
        if self._retries >= MAX_RETRIES:
            timeouts_s = REDUCED_TIMEOUT_S, REDUCED_TIMEOUT_S
        else:
            timeouts_s = MATCH_TIMEOUT_S, MATCH_TIMEOUT_S
        for timeout_s in timeouts_s:  # Twice, since the clock also counts other threads' work.
            with suppress(TimeoutError):
                return self._search(name, timeout=timeout_s, concurrent=False) is not None
        if self._retries < MAX_RETRIES:
            self._retries += 1
            with suppress(TimeoutError):
                return self._search(name, timeout=RETRY_TIMEOUT_S, concurrent=False) is not None
        return None

    def too_slow(self, name: str) -> BrokerError:
        return _invalid(self.text, f"it backtracks too much on the name {name!r}")


def suits_first_release(text: str) -> bool:
    """Whether the first release, which does not translate from PCRE, takes the pattern."""
    try:
        _compile(text)
    except ValueError:
        return False
    return True


def _compile(source: str) -> regex.Pattern[str]:
    """Raises ValueError with the cause."""
    if _VERBOSE_FLAG.search(source):  # Spaces would hide repeats from the next check.
        raise ValueError("the x flag can be combined only with i, m, s, J, U and X")
    if _unrolled_size(source) > MAX_UNROLLED_CHARACTERS:
        raise ValueError("its repeat counts are too large")
    try:
        return regex.compile(source, cache_pattern=False)
    except Exception as error:  # Odd flags and deep nesting raise more than regex.error.
        raise ValueError(str(error)) from None


def _unrolled_size(text: str) -> int:
    """Return an upper bound on the pattern's compiled size.

    The compiler expands counted repeats, and nested ones multiply.
    """
    of_groups, of_atoms = [1], [1]
    for repeat in _COUNTED_REPEAT.finditer(text):
        counts = of_groups if repeat["before"] in ")}" else of_atoms
        counts.append(max(1, int(repeat["least"])))
    return (len(text) + sum(of_atoms)) * math.prod(of_groups)


def _invalid(text: str, problem: str) -> BrokerError:
    return InvalidRequestError(f"invalid pattern {text[:80]!r}: {problem}")
