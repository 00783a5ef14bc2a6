"""Finds, downloads, inspects and converts models."""
