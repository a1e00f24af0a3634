"""An HTTP service from prompts to a pipeline's tensors. The client needs no extra; the server needs two.

`server` starts one `worker` process or several. In each, `connections` speaks HTTP and `app` has the routes.
`keys` gives a request its namespace, and `encoding` takes it through `reading`, `fetching` and `batching`.
"""

from ti_loader.serving.client import Client, Encoded

__all__ = ["Client", "Encoded"]
