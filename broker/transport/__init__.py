"""Client sockets: listeners, TLS, buffered output and heartbeats."""
