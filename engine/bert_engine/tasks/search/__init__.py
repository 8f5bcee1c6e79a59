"""What the tasks embed and rerank share. It is no task itself."""
