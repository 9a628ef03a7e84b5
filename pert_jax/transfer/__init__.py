"""The model that a run starts from: trained, with a new vocabulary, from a teacher, or new."""
