"""Trains LoRA adapters: on a job's examples, on chats or on plain text."""
