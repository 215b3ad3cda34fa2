"""Matrix products with their neighbours fused in, and their tiles."""
