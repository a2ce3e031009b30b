"""The entrypoint of the container images."""
