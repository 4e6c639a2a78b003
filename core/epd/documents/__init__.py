"""Files that have pages. The gateway and its clients count them by the same code."""
