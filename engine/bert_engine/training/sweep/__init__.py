"""`bert-engine sweep`: a run for each combination of some keys, in one process."""
