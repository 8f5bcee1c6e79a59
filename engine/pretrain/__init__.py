"""The names under which release 1 ran pretraining from Python. `engine.train` runs every task."""
