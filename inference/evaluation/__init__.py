"""Turns scored rows into metrics, segments and the results of gates."""
