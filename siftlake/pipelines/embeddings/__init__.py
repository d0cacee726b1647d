"""Commands that compute embeddings and search them."""
