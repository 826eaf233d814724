"""One report model, rendered as text, JSON or HTML."""
