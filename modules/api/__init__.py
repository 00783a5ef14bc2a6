"""The HTTP API: the wire formats, and who may call them."""
