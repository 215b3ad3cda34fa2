"""The drafters that run a head, and how a head is replaced while it serves."""
