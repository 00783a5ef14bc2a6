"""Writes Hugging Face models and LoRA adapters as GGUF files."""
