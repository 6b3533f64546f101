"""STOMP 1.0 to 1.2, with RabbitMQ's destinations and headers."""
