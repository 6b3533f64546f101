"""The same loads on Leveret and on RabbitMQ, measured side by side."""
