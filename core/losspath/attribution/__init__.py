"""Attribution of a prediction to a transformer's layers, heads and tokens."""
