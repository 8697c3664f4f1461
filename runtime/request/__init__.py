"""One request: its options, its state while it runs, and what it returns."""
