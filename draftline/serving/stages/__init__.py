"""The prompt stages under Triton: what their models compute, the calls to them, and their warm-up."""
