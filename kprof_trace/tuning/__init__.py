"""Measures commands against each other, and tries fixes on a job with no edit to its script."""
