"""Measures work in lines of Python that run, which does not depend on the machine's speed."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def counting_lines():
    work, previous = SimpleNamespace(lines=0), sys.gettrace()

    def trace(_frame, event, _argument):
        work.lines += event == "line"
        return trace

    sys.settrace(trace)
    try:
        yield work
    finally:
        sys.settrace(previous)
