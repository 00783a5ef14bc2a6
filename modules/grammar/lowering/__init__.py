"""From our grammar form to a program for llguidance with exactly the same language."""
