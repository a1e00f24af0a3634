"""Writes an export from the weights of a PyTorch model, node by node and with no tracing."""
