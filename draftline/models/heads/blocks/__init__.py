"""Block drafters (DFlash, DSpark, DFlash 2): heads that guess many tokens in one pass."""
