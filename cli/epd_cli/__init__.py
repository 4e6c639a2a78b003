"""The `epd` command, and the supervisor behind `epd serve`."""
