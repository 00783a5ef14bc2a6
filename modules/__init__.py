"""Gramarye's packages. Imports point down the layers listed in pyproject.toml."""
