"""The command line: the flags, and one file for each subcommand."""
