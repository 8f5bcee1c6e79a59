"""One text or a pair, to one label, several labels or a number."""
