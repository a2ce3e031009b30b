"""Study files, and studies on this machine."""
