"""Batch extraction: generates a structured record for each row of a table, and resumes after an interruption."""
