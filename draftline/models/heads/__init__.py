"""Draft heads: small networks that guess ahead from the target's hidden states."""
