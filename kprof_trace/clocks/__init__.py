"""Finds the lines that lead from one clock to another: a device's to its host's, and a rank's to the others'."""
