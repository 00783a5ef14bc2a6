"""The Grammar tab."""
