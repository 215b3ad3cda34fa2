"""What a checkpoint's files are, and where. Importing it loads no torch."""
