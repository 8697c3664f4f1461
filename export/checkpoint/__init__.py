"""Reading a Hugging Face checkpoint: its files, weights, tokenizer and draft."""
