"""What runs in each round. Plain Python, with no tensors."""
