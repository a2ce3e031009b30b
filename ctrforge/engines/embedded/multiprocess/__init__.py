"""Starts, directs and watches the processes of a distributed run."""
