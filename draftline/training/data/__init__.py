"""The first phase of training: the target's answers, and where they are kept."""
