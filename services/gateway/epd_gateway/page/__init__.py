"""The page at `/`: a chat, each request's timeline and the fleet's load."""
