"""What operators can see of a running cluster, from any of its nodes."""
