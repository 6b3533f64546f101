"""Sends the same requests to Leveret and to RabbitMQ, and reports where the answers differ."""
