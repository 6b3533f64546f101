"""TLS for clients: the certificates, and sockets that any protocol can use."""
