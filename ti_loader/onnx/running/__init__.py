"""Running an export on ONNX Runtime and NumPy. Nothing here imports PyTorch, transformers or diffusers."""
