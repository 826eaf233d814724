"""User-written functions: running them in a subprocess, testing them, and their known bugs."""
