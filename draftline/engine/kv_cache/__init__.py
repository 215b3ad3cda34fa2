"""Who holds which block of the KV cache. The tensors themselves are in `models/cache.py`."""
