"""Finds what is wrong or at risk in a cluster, when an operator asks."""
