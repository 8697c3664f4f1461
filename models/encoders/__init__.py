"""Encoders of text, sound and pictures: their layers, and the operators that only they and their readers use."""
