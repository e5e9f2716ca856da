"""The event loop that the package's own threads and commands run on."""

import asyncio


def new_event_loop() -> asyncio.AbstractEventLoop:
    """uvloop where it is installed. It has no wheels for Windows."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()
