"""What an operator sees and sets: request ids, the log, metrics and the bound on waiting requests."""
