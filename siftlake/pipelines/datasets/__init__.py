"""Loading and storing a data set's samples, images, embeddings and weights, for all commands."""
