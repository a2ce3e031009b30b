"""Operators, workflows, and the stored form of a fitted workflow."""
