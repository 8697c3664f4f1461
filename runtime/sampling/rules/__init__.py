"""Verification rules for sampled trees. They keep the distribution of the text, but not a seed's text."""
