"""The encodings of messages, and the conversions between them."""
