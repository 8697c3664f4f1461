"""From a torch trace to ONNX files, for our kernels or for stock operators."""
