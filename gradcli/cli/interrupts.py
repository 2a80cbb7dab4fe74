"""Stopping on Ctrl-C and SIGTERM, also where other code swallows the interrupt."""

import signal

_received: list[int] = []


def listen() -> None:
    """Make a job that is told to stop unwind as on Ctrl-C, so that it leaves no partial file."""
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a background job
        signal.signal(signal.SIGINT, _interrupt)


def _interrupt(number: int, _: object) -> None:
    _received.append(number)
    raise KeyboardInterrupt


def stop_if_interrupted() -> None:
    """Raise an interrupt again that was lost, as in a bare `except` or while torch is imported."""
    if _received:
        raise KeyboardInterrupt
