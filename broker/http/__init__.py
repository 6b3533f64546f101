"""The management API, with RabbitMQ's routes and shapes."""
