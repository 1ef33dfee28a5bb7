"""Folds over a timeline's parts. Analyses return data; `report/` prints it."""
