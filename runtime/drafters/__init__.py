"""Drafters guess tokens. A wrong, slow or empty one can cost time, and never a token."""
