"""The server side of AMQP 0-9-1: connections and their channels."""
