"""Steps from one timeline to another. None of them knows a format."""
