"""The front end for RabbitMQ's stream protocol."""
