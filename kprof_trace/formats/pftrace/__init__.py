"""Perfetto's protobuf format."""
