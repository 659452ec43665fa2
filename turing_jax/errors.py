"""The exceptions that the commands turn into one line."""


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


def missing_extra(what: str, extra: str) -> str:
    return f"{what} needs the extra {extra}: pip install '.[{extra}]'"
