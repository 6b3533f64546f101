"""The pair of links over which a client sends requests to the management node, and gets answers."""

from collections import deque

from broker.formats.amqp10 import decode
from broker.model.errors import AccessRefusedError, NotAllowedError
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.errors import Condition, ConditionError
from broker.protocols.amqp10.incoming import ACCEPTED, IncomingLink
from broker.protocols.amqp10.links import LinkOwner
from broker.protocols.amqp10.management import ManagementNode
from broker.protocols.amqp10.outgoing import OutgoingLink
from broker.protocols.amqp10.scanner import Transfers
from raft.scheduler import Job

MANAGEMENT_NODE = "/management"
REQUEST_CREDIT = 8  # So many requests may be unanswered.
MAX_REQUEST_BYTES = 128 << 10
_PAIRED = {"paired": True}


def _require_paired(attach: p.Attach) -> None:
    if decode(attach.properties.get("paired", b"\x40")) is not True:
        detail = f"a link to {MANAGEMENT_NODE} must have the property 'paired'"
        raise ConditionError(Condition.INVALID_FIELD, detail)


class ResponseLink(OutgoingLink):
    """Sends the answers to the requests of the link that has the same name."""

    def __init__(self, owner: LinkOwner, attach: p.Attach, handle: int) -> None:
        super().__init__(owner, attach, handle, is_settled=True)
        self._responses: deque[tuple[bytes, Job]] = deque()

    async def _open(self, attach: p.Attach) -> None:
        _require_paired(attach)
        self._answer_source(attach, p.Source(MANAGEMENT_NODE), properties=_PAIRED)

    def require_room(self) -> None:
        """Each new request link has its own credit, so credit alone does not bound the answers."""
        if len(self._responses) >= REQUEST_CREDIT:
            detail = f"{REQUEST_CREDIT} answers of {MANAGEMENT_NODE} already wait for link credit"
            raise ConditionError(Condition.RESOURCE_LIMIT_EXCEEDED, detail)

    def respond(self, response: bytes, on_sent: Job) -> None:
        self._responses.append((response, on_sent))
        self._send_responses()

    def _send_responses(self) -> None:
        while self._responses and self.credit > 0 and self.is_open:
            response, on_sent = self._responses.popleft()
            self._send(self._owner.core.deliveries.issue_numbers(1), [(response, b"")])
            self._output.after_transfers(self._transfers, on_sent)

    def _apply(self, credit: int, flow: p.Flow) -> None:
        self.credit = credit
        self._send_responses()
        if flow.drain or flow.echo:
            self._report(flow, len(self._responses))


class RequestLink(IncomingLink):
    """Carries out management requests, one after the other."""

    async def _open(self, attach: p.Attach) -> None:
        _require_paired(attach)
        self.address = MANAGEMENT_NODE
        self._answer(
            attach,
            rcv_settle_mode=p.SETTLES_FIRST,
            max_message_size=MAX_REQUEST_BYTES,
            properties=_PAIRED,
        )
        self._grant(REQUEST_CREDIT)

    def _require_size(self, size_bytes: int) -> None:
        if size_bytes > MAX_REQUEST_BYTES:
            detail = f"a management request may have {MAX_REQUEST_BYTES} bytes"
            raise ConditionError(Condition.MESSAGE_SIZE_EXCEEDED, detail)

    async def _take(self, transfers: Transfers) -> None:
        owner = self._owner
        node = ManagementNode(owner.connection.broker, self._session)
        for delivery_id, (start, end) in enumerate(transfers.spans, transfers.first_id):
            self._require_size(end - start)
            partner = self._partner()
            partner.require_room()
            try:
                response = await node.serve(transfers.data[start:end])
            except AccessRefusedError as error:  # As in RabbitMQ, this has no status code.
                owner.fail(error)
                self.is_open = False
                self._drop_steps()
                return
            except NotAllowedError as error:
                refusal = ConditionError(Condition.UNAUTHORIZED_ACCESS, error.detail)
                owner.connection.close_with(refusal)
                return
            if not transfers.is_settled:
                self._settle(delivery_id, 1, ACCEPTED)
            partner.respond(response, self._grant_one)

    def _grant_one(self) -> None:
        self._grant(self.credit + 1)

    def _partner(self) -> ResponseLink:
        for link in self._owner.links.values():
            if isinstance(link, ResponseLink) and link.name == self.name:
                return link
        detail = f"no receiving link named '{self.name[:200]}' is attached to {MANAGEMENT_NODE}"
        raise ConditionError(Condition.PRECONDITION_FAILED, detail)

    async def _settle_up(self) -> None:
        """A request is done once its step is."""
