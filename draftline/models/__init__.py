"""Weights, and the networks that run them."""
