"""Chats: their templates, reasoning, tool calls, characters and attachments, and the result of a generation."""
