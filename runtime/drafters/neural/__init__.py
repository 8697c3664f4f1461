"""Drafters that run a graph: a draft model, a head, or the target with sublayers left out."""
