"""The frames with which the broker answers a client: CONNECTED, RECEIPT and ERROR."""

from broker.formats.primitives import to_bytes
from broker.model.errors import BrokerError
from broker.protocols.stomp.errors import summary_of
from broker.protocols.stomp.frames import VERSIONS, Headers, encode_frame
from broker.transport.output import SocketOutput


class Replies:
    """Writes the answers to one client, in the version that it speaks."""

    def __init__(self, output: SocketOutput) -> None:
        self.output, self.version = output, VERSIONS[-1]
        self.has_failed = False  # A later receipt would suggest that all before it went well.

    def connected(self, headers: Headers) -> None:
        """No version escapes the headers of this frame."""
        self.output.write(encode_frame("CONNECTED", headers, "1.0"))

    def receipt(self, receipt_id: str | None) -> None:
        if receipt_id is not None and not self.has_failed:
            self.output.write(encode_frame("RECEIPT", {"receipt-id": receipt_id}, self.version))

    def refusal(self, error: BrokerError, receipt_id: str | None) -> None:
        cause = {} if receipt_id is None else {"receipt-id": receipt_id}
        self.error(summary_of(error), error.detail, cause)

    def error(self, summary: str, detail: str, headers: Headers) -> None:
        usual = {"message": summary, "content-type": "text/plain", "version": ",".join(VERSIONS)}
        body = to_bytes(detail.replace("\0", "\ufffd"))
        self.output.write(encode_frame("ERROR", usual | headers, self.version, body))
