"""The gateway: OpenAI's API, media, routing, recovery and detokenising."""
