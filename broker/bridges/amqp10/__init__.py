"""An AMQP 1.0 client with one link, and the ends of a shovel that use it."""
