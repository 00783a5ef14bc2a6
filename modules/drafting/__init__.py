"""Guesses how a reply goes on, so that one pass can check several tokens."""
