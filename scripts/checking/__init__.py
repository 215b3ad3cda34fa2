"""The parts of `speculative_decoding_test.py` and `soak.py`."""
