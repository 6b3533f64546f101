"""What makes nodes a cluster: links, founding, metadata and placement. Internal."""
