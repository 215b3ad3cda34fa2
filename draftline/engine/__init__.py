"""The decoding loop and what it keeps."""
