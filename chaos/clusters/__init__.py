"""Throwaway clusters of real brokers: processes, network namespaces or containers."""
