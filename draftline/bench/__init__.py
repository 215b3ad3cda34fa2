"""Measures a running server, for `draftline bench`, the check script and the benchmark."""
