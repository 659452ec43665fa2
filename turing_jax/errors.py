"""The exceptions that the commands turn into one line, and words for such lines."""

import difflib
import re
import warnings
from collections.abc import Sequence


class TuringError(ValueError):
    """A fault in the user's settings, files or arrays. The message names the cause."""


class Interrupted(KeyboardInterrupt):
    """A signal asked the process to stop."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


STOP_SIGNALS: list[int] = []  # those that a command has received


def stop_if_signalled() -> None:
    """A library may swallow the exception that a signal raises, so it can be raised again."""
    if STOP_SIGNALS:
        raise Interrupted("stopped", STOP_SIGNALS[0])


def warn(message: str) -> None:
    """A command prints it as one line."""
    warnings.warn(message, stacklevel=2)


def missing_extra(what: str, extra: str) -> str:
    return f"{what} needs the extra {extra}: pip install '.[{extra}]'"


def some(names: Sequence[object], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def counted(count: int, text: str) -> str:
    """The count and its text, in which the plural is marked so: image[s] [is|are]."""
    forms = re.sub(r"\[(?:([^]|]*)\|)?([^]]*)]", lambda m: m[1] or "" if count == 1 else m[2], text)
    return f"{count:,} {forms}"


def suggestion(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" (did you mean {close[0]}?)" if close else ""
