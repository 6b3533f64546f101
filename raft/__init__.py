"""Raft: an algorithm without I/O, and MultiRaft, which drives all groups of a node. Internal."""
