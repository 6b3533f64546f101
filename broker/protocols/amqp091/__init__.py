"""The front end for AMQP 0-9-1."""
