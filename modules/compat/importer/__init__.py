"""Imports a text-generation-webui installation."""
