"""Nearest-neighbour search, neighbour graphs and clustering of embeddings, through FAISS."""
