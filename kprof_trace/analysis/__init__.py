"""Answers questions about a timeline. Each module takes the `Index` of one part at a time, and returns typed rows."""
