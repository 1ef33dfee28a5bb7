"""Joins the timelines of many ranks into one."""
