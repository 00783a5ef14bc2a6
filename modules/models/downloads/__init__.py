"""Fetches models from the Hugging Face hub and from object stores."""
