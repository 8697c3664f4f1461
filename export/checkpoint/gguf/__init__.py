"""A GGUF file of llama.cpp, read as the checkpoint that it was converted from."""
