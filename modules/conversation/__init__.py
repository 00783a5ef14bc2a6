"""From messages and a constraint to an engine request."""
