"""Drafters with no weights: they look continuations up in text or in tables."""
