"""Views of the model's internals: layers, attention heads, activations and attribution."""
