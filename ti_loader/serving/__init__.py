"""An HTTP service from prompts to a pipeline's tensors. The client needs no extra; `server` needs two."""

from ti_loader.serving.client import Client, Encoded

__all__ = ["Client", "Encoded"]
