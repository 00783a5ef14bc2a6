"""From logits to one allowed token."""
