"""The speculation policy: which drafters run, and which of their guesses get a row in the target's pass."""
