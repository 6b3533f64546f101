"""A day of the cluster's depths and rates, which each node keeps in memory."""
