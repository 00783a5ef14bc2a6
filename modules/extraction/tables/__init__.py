"""Reads tables from CSV, spreadsheets, JSON and folders of text files, and writes them as CSV or XLSX.

A saved job resumes only if the digest of its input's cells is unchanged. So a change in the text that a reader gives
for a cell needs a new format of the job file.
"""
