"""The sequences' tokens on the device, and the drafts that follow them."""
