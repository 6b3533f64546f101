"""A small AMQP 0-9-1 client, on the codec of the front end."""
