"""Forward passes: filling a graph's inputs, and running it at the smallest bucket that fits."""
