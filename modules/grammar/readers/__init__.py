"""Each syntax, read into our one grammar form."""
