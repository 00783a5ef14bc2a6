"""Turns each row of a table into a record, and survives being interrupted."""
