"""The AMQP broker: protocol, routing, queues, HTTP and the command line. Internal."""
