"""Runs an export on ONNX Runtime and NumPy. Nothing here imports PyTorch, transformers or diffusers.

From the bottom up: a `GraphSession` runs one graph on arrays. A `WindowRunner` batches and caches one encoder's
windows, and opens the sessions that they need. An `ExportedEncoder` picks the outputs that a pipeline reads from that
encoder. A `Conditioner` joins all the encoders of an export.
"""
