"""One run for any task: its config, loop, resuming, folder and logs."""
