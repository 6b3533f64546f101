"""The methods that open and close a channel, and select confirms or transactions."""

from broker.formats.field_codecs import BINARY, BIT, SHORT_TEXT
from broker.protocols.amqp091.layout import (
    Method,
    Short,
    ShortText,
    method,
)


@method(20, 10, after=[SHORT_TEXT])
class ChannelOpen(Method):
    """Opens the channel on which it is sent."""


@method(20, 11, after=[BINARY])
class ChannelOpenOk(Method):
    """Tells the client that the channel is ready."""


@method(20, 20)
class ChannelFlow(Method):
    """Asks to pause or resume deliveries. Leveret refuses to pause."""

    active: bool = True


@method(20, 21)
class ChannelFlowOk(Method):
    """Reports whether deliveries are flowing."""

    active: bool = True


@method(20, 40)
class ChannelClose(Method):
    """Starts closing the channel from either side, and gives the reason."""

    reply_code: Short = 200
    reply_text: ShortText = ""
    class_id: Short = 0
    method_id: Short = 0


@method(20, 41)
class ChannelCloseOk(Method):
    """Confirms a channel.close, which frees the channel's number."""


@method(30, 10, after=[SHORT_TEXT, BIT])
class AccessRequest(Method):
    """Asks for an AMQP 0-8 access ticket, as some old clients still do."""


@method(30, 11)
class AccessRequestOk(Method):
    """Returns a fixed ticket, which has no effect."""

    ticket: Short = 1


@method(85, 10)
class ConfirmSelect(Method):
    """Turns on publisher confirms for the channel."""

    no_wait: bool = False


@method(85, 11)
class ConfirmSelectOk(Method):
    """Tells the client that publisher confirms are on."""


@method(90, 10)
class TxSelect(Method):
    """Makes the channel transactional."""


@method(90, 11)
class TxSelectOk(Method):
    """Tells the client that the channel is transactional."""


@method(90, 20)
class TxCommit(Method):
    """Carries out the transaction's publishes and acknowledgements."""


@method(90, 21)
class TxCommitOk(Method):
    """Confirms that the transaction has taken effect."""


@method(90, 30)
class TxRollback(Method):
    """Discards the transaction's publishes and acknowledgements."""


@method(90, 31)
class TxRollbackOk(Method):
    """Confirms that the transaction was discarded."""
