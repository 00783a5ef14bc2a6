"""Everything that exists for users of text-generation-webui: its files, flags, routes and extension API."""
