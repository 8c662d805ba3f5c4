"""Read records from the log and train the model on them."""
