"""RabbitMQ's stream protocol, on the replicated logs of `broker.streams`."""
