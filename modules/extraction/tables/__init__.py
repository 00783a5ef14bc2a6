"""Reads tables as people save them, and writes them for spreadsheets."""
