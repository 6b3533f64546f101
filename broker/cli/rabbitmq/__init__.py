"""RabbitMQ's commands under their own names, with the output and statuses that scripts expect."""
