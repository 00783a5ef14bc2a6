"""Writes Hugging Face models and adapters as GGUF files."""
