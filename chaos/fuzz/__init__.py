"""Coverage-guided fuzzing of the parsers. A target takes any bytes, and raises only on a bug."""

from typing import Protocol


class FuzzTarget(Protocol):
    """The functions that a module must offer to be fuzzed."""

    def examples(self) -> list[bytes]:
        """Valid inputs for the fuzzer to start from."""

    def check(self, data: bytes) -> None: ...


def pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]
