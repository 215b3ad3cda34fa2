"""Tensors in and out: what each model takes and gives, and how they are read and written."""
