"""Text in and out: chat templates, tokenising and detokenising."""
