"""What a run would need on some chips, without them."""
