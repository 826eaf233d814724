"""Functions and classes that render the application state as lines of styled text."""
