"""Reads RabbitMQ's configuration: rabbitmq.conf, conf.d, enabled_plugins and RABBITMQ_*."""
