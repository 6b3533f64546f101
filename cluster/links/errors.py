"""The errors that end a connection for a reason other than a network failure."""


class MalformedMessage(Exception):
    """Raised by a handler for a payload that it cannot decode. Resets that one connection."""


class PeerError(ConnectionError):
    """The other end broke the protocol or cannot be linked to, so an operator should know.

    The text is the same at every retry, which is how it comes to be logged only once.
    """

    def __init__(self, cause: str, peer: str | None = None) -> None:
        super().__init__(cause)
        self.peer = peer
