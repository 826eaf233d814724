"""The user's configuration (Scene) and the results computed from it (Trace)."""
