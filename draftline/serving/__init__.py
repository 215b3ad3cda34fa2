"""Everything that knows Triton."""
