"""Near-duplicates, and splits that keep them on one side."""
