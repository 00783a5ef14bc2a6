"""Sampling: from a row of logits and a token mask to one token."""
