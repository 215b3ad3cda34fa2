"""What the loop, the target and the drafter share: the batch state, and the spec of each round.

A round is one target pass, the acceptance of its drafts, and the drafting for the next. A sequence's tokens and
length live on the device, so a round can be launched before the previous one's results are known.
"""
