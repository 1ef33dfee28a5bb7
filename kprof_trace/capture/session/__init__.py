"""A recording: a window says when, sources say what, and a sink says where."""
