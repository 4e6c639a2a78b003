"""What epd's services share."""
