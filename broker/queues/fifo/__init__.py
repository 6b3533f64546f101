"""Classic and quorum queues, which share one state machine."""
