"""The explorer's immutable application state. Each action returns the next state."""
