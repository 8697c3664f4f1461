"""Opens a bundle, owns the buffers and runs the loop. It never imports torch, transformers or onnx."""
