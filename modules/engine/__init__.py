"""The decode loop, the worker process that runs it, and its supervisor."""
