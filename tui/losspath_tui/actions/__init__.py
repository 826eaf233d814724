"""The state transitions bound to keys and clicks. Each creates a Scene or changes the focus."""
