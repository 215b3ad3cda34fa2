"""The ways of guessing the next tokens. A guess can cost time, but never change an answer."""
