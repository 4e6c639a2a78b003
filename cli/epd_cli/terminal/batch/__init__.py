"""`epd batch`: a `source` gives items, `asker` gets their results, and `run` stores them."""
