"""What an operator sees of a running server: its metrics, and its lines in the log."""
