"""Classic and quorum queues: one replicated machine, and each node's way of using it."""
