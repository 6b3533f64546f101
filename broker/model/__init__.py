"""What all layers of the broker share: messages, errors and queue options."""
