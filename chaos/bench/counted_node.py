"""Runs `leveret` with its steps counted. SIGUSR2 writes the totals so far to `steps.json`."""

import cProfile
import json
import re
import signal
import sys
import threading
from collections import Counter
from pathlib import Path

TOTALS_FILE = "steps.json"

# Each kind of step is recognised by the names of the functions that carry it out.
_FUNCTIONS = {
    "task_switches": re.compile(r"^Runner\.reschedule$"),
    "thread_hand_offs": re.compile(r"'put' of '_queue\.SimpleQueue'"),
    "system_calls": re.compile(
        r"of '(_socket\.socket|select\.epoll)'|method (posix\.(?!fspath)|time\.thread_time)"
    ),
}


class StepCounter:
    """Counts the calls of every thread of this process."""

    def __init__(self) -> None:
        self._profiles: list[cProfile.Profile] = []

    def start(self) -> None:
        threading.setprofile(self._count_this_thread)
        self._count_this_thread()

    def _count_this_thread(self, *_: object) -> None:
        try:
            (profile := cProfile.Profile()).enable()
        except ValueError:  # From Python 3.12 on, the first profile covers all threads.
            sys.setprofile(None)
        else:
            self._profiles.append(profile)

    def write_totals(self, *_: object) -> None:
        """Its own calls are left out."""
        self._profiles[0].disable()
        totals = Counter(dict.fromkeys(["python_calls", *_FUNCTIONS], 0))
        for entry in [entry for profile in self._profiles for entry in profile.getstats()]:
            name = entry.code if isinstance(entry.code, str) else entry.code.co_qualname
            totals["python_calls"] += entry.callcount
            for step, pattern in _FUNCTIONS.items():
                totals[step] += entry.callcount if pattern.search(name) else 0
        (draft := Path(f"{TOTALS_FILE}.new")).write_text(json.dumps(totals))
        draft.replace(TOTALS_FILE)
        self._profiles[0].enable()


if __name__ == "__main__":
    from broker.cli import main

    counter = StepCounter()
    signal.signal(signal.SIGUSR2, counter.write_totals)
    counter.start()
    main(prog_name="leveret")
