"""Ends the process when its disk hangs, so that its clients move to another node.

Reads and quick syncs run on the event loop. If one of them never returns, no task can react.
"""

import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType
from typing import NoReturn

from cluster.disk_monitor import HUNG_AFTER_S
from storage import disk

TICK_S = 1.0
STOP_TIMEOUT_S = 20.0


def watch_event_loop() -> None:
    """Start the watchdog thread. Call this on the event loop's thread."""
    arguments = (threading.get_ident(),)
    threading.Thread(target=_watch, args=arguments, name="watchdog", daemon=True).start()


def limit_shutdown() -> None:
    """Abort unless the node stops in time.

    A clean stop waits for the last write, which a hung disk never finishes.
    """
    cause = f"the node has not stopped within {STOP_TIMEOUT_S:g} s; its disk may be hung"
    timer = threading.Timer(STOP_TIMEOUT_S, _abort, [cause])
    timer.daemon = True
    timer.start()


def _watch(loop_thread: int) -> None:
    """Abort if the event loop stays in one disk call.

    This counts ticks instead of reading a clock, so that a freeze of the whole process does not
    look like a hang.
    """
    call, waited_s = None, 0.0
    while waited_s < HUNG_AFTER_S:
        time.sleep(TICK_S)
        earlier, call = call, _disk_call_in(sys._current_frames().get(loop_thread))
        waited_s = waited_s + TICK_S if call is not None and call is earlier else 0.0
    _abort(f"a disk operation has not returned for {HUNG_AFTER_S:g} s, so this node has failed")


def _disk_call_in(innermost: FrameType | None) -> FrameType | None:
    """The frame of the call into the file system that the thread is in, if any."""
    frames = (frame for frame, _ in traceback.walk_stack(innermost)) if innermost else ()
    return next((frame for frame in frames if frame.f_code.co_filename == disk.__file__), None)


def _abort(cause: str) -> NoReturn:
    # A process cannot end while a thread is stuck in the kernel, and its sockets would stay open.
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            if int(descriptor) > sys.stderr.fileno():
                connection = socket.socket(fileno=int(descriptor))
                try:
                    connection.shutdown(socket.SHUT_RDWR)
                finally:
                    connection.detach()
    try:
        os.write(sys.stderr.fileno(), f"Error: {cause}\n".encode())
    finally:
        os._exit(1)
