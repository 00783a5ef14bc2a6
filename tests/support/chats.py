"""Saved chats, without the page."""

from modules.compat.chat_files import read_upload, save_upload


def import_chat(store, file_name, data):
    """Uploads a chat that has no pictures, and returns its id."""
    return save_upload(store, read_upload(file_name, data), {})
