"""From a media URL to bytes (`sources`), and from bytes to a picture (`images`)."""
