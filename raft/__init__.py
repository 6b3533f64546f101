"""Consensus: a core without I/O, and the host that drives all groups of a node. Internal."""
