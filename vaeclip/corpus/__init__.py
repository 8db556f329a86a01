"""Users' files, read into one schema of posts."""
