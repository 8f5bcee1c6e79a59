"""What classify, tag and embed share: examples, packing, labels, scores, and the run around them."""
