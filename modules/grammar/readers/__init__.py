"""One reader for each syntax, all of which produce the grammar IR."""
