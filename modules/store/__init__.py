"""Everything that users store: the SQLite database and the files in the data folder."""
