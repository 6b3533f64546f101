"""The AMQP 0-9-1 codec, as RabbitMQ speaks it. Nothing here does I/O."""
