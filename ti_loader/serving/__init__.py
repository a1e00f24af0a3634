"""An HTTP service from prompts to a pipeline's tensors. The client needs no extra; the server needs two.

`server` starts one `worker` process or several. In each, `connections` speaks HTTP and `app` answers a request: `keys`
gives its namespace, `reading` plans its prompts, `limits` makes room for it, and `batching` encodes it.
"""

from ti_loader.serving.client import Client, Encoded

__all__ = ["Client", "Encoded"]
