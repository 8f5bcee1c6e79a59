"""`bert-engine predict`: scores files of any size and number."""
