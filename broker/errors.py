"""The error that ends a command with one line instead of a traceback."""


class FatalError(Exception):
    """Something that the operator must put right. The text names the cause and the way out."""
