"""Fetches models from Hugging Face and from other stores."""
