"""The engine for a frontend in another process, whose work then never holds the loop's GIL."""
