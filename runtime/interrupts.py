"""Tells an interrupt, which belongs to the thread that it hit, from a fault of the code that was running."""

import signal
import threading
import traceback


def is_interrupt(error: BaseException) -> bool:
    """Ctrl-C, or whatever a signal handler raised, such as an application's timeout. Only the main thread gets them."""
    if threading.current_thread() is not threading.main_thread():
        return False
    if not isinstance(error, Exception):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
