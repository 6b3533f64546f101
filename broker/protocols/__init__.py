"""The front ends, one for each client protocol. None imports another."""
