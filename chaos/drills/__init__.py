"""Scripted operations and outages on real clusters, each with the limits that it must keep."""
