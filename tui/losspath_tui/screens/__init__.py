"""Textual input widgets. They emit actions; the State remains the source of truth."""
