"""What the loop, the target and the drafter share: a batch state of tensors, and the spec of each round.

A sequence's tokens and length live on the batch state, not on the host. So a round needs nothing from the
host but its spec, and can be launched before the previous one's results are known.
"""
