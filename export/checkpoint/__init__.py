"""Reading a checkpoint, in whichever form it is stored: its files, weights, tokenizer and draft."""
