"""Starts tritonserver, keeps it running and stops it."""
