"""The inference engine.

The Supervisor, in the server, starts a Worker process. There Admission turns each request into a RequestState, and the
DecodeLoop runs all of them in batches that the Scheduler picks.
"""
