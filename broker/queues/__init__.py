"""The state machines of queues and streams, and this node's handles on them."""
