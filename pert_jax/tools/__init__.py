"""What stands on pretraining and fine-tuning. Neither of those imports anything here."""
