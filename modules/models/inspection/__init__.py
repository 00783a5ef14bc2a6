"""Reads a model's headers, and says what it is and whether it can load."""
