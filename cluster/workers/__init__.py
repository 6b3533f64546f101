"""Several worker processes that act as one node. The primary decides for all of them."""
