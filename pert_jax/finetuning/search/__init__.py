"""Search: embeddings that find documents, and rerankers that order them."""
