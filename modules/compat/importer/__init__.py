"""The `import` command: copies a text-generation-webui installation's data into the data folder."""
