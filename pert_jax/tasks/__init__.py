"""What each task adds to the shared loop: features, loss, decoding and scores."""
