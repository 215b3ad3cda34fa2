"""Trains a draft head on its target's own answers."""
