"""The encoder, its heads, their starting values and their Hugging Face names."""
