"""Turns Ctrl-C and requests to terminate into KeyboardInterrupt, so that half-written work is removed."""

import signal
import sys
from types import FrameType


class Terminated(KeyboardInterrupt):
    """By a signal other than Ctrl-C's. It ends even a command that outlives Ctrl-C."""


def interrupt_on_signals() -> None:
    for number in [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]:
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):  # nohup ignores some
            signal.signal(number, _interrupt)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Inside torch it waits for our next call, since torch's C++ can turn it into another error, or abort."""
    while frame and _package_of(frame) not in ("foretree", "torch"):
        frame = frame.f_back
    if frame and _package_of(frame) == "torch" and sys.gettrace() is not _interrupt_our_call:
        sys.settrace(_interrupt_our_call)
        return
    sys.settrace(None)  # a second signal does not wait
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated


def _interrupt_our_call(frame: FrameType, event: str, argument: object) -> None:
    if _package_of(frame) == "foretree" and frame.f_globals is not globals():  # a second signal calls this module
        raise KeyboardInterrupt  # which also ends the tracing


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
