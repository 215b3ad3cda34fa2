"""Matrix products, and what adapters add to them."""
