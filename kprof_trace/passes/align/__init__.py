"""Finds the line from each rank's clock to the lowest rank's."""
