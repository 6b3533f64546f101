"""Streams: replicated logs that any number of consumers read from any point."""
