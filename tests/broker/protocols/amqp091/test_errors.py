from broker.protocols.amqp091.errors import AmqpError, ReplyCode


def test_text_starts_with_the_name_of_the_reply():
    assert AmqpError(ReplyCode.NOT_FOUND, "no queue 'q'").text == "NOT_FOUND - no queue 'q'"


def test_long_text_is_cut_between_characters():
    assert AmqpError(ReplyCode.NOT_FOUND, "é" * 200).text == "NOT_FOUND - " + "é" * 121


def test_text_is_utf8_even_when_it_quotes_bytes_that_are_not():
    assert AmqpError(ReplyCode.NOT_FOUND, "key \udcff").text == "NOT_FOUND - key ?"


def test_only_soft_errors_spare_the_connection():
    soft = [reply for reply in ReplyCode if not AmqpError(reply, "").closes_connection]
    assert soft == [200, 311, 312, 313, 403, 404, 405, 406]
