"""Finds and imports extensions, runs their hooks and contains their failures."""
