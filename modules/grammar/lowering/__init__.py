"""Lowers the grammar IR to an llguidance program that has exactly the same language."""
