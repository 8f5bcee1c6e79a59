"""What a run keeps on disk in order to go on, and the best model so far."""
