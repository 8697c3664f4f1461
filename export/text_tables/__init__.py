"""What the native runtime needs to turn text into tokens and back. docs/bundle.md describes the file."""
