"""An HTTP service that turns prompts into a pipeline's tensors, and its client.

The client needs no extra. The server needs the `onnx` and `serve` extras.

`server` starts one `worker` process or several. In each, `connections` speaks HTTP and `app` has the routes. `keys`
gives a request its namespace in the registry, and `encode_handler` takes it through `reading`, `fetching` and
`batching`. A *tenant* is all the callers whose keys reach one namespace.
"""

from ti_loader.serving.client import Client, EncodedPrompts

__all__ = ["Client", "EncodedPrompts"]
