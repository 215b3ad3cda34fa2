"""Weights in their formats, and how they are read."""
