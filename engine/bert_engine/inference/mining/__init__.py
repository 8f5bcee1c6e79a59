"""`bert-engine mine`: finds hard negatives for each pair of a query and its positive."""
