"""Runs the engine as a Ray Serve deployment. Only child processes import Ray."""
