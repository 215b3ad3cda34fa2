"""Launches rounds on the device, and carries their inputs and outputs."""
