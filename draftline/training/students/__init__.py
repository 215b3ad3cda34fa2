"""The heads as they are trained."""
