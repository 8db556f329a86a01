"""The class that users extend to fuse features in their own way."""
