"""What exists in the cluster: the broker's part of the replicated metadata."""
