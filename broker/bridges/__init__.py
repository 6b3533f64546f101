"""Shovels and federation links, and the client with which they reach a broker."""
