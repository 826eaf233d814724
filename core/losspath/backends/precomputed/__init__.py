"""The backend for logits and targets that the user computed elsewhere."""
