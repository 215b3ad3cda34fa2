"""The sequences' tokens, and the drafts that follow them."""
