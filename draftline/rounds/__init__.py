"""What the loop, the target and the drafter share: a board of tensors, and the shape of each round.

A sequence's tokens and length live on the board, not on the host. So a round needs nothing from the
host but its shape, and can be launched before the previous one's results are known.
"""
