"""What is computed from a post: its embeddings, its fingerprints, and the batch that carries them."""
