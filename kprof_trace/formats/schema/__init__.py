"""What our own files hold beside their events, in either format."""
