"""From a media URL to bytes (`sources`), and from bytes to pictures (`images`, `videos`)."""
