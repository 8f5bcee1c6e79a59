"""The schemas of a run and of a loaded model, and their files. Nothing here imports torch."""
