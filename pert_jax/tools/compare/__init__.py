"""Fine-tunes several models on several tasks in the same way, and tabulates them."""
