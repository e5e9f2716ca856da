"""The event loop that the package's own threads and commands run on."""

import asyncio
import signal
import sys
from collections.abc import Callable


def new_event_loop() -> asyncio.AbstractEventLoop:
    """uvloop where it is installed. It has no wheels for Windows."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def on_stop_signals(stop: Callable[[], object]) -> None:
    """Has the running loop call `stop` for SIGINT and SIGTERM."""
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        if sys.platform == "win32":
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
        else:
            loop.add_signal_handler(number, stop)
