"""Posts to embeddings: decode, tokenise and run the backbone fast."""
