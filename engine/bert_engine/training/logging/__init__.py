"""Where a run's numbers go: the terminal, files, plots and trackers."""
