"""Shared utilities: errors, limits, threading, progress reporting, parsing and formatting."""
