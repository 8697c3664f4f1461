"""Between text and tokens: chat templates, the tokenizer, and streaming."""
