"""What mixers need besides attention itself."""
