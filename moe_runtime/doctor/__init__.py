"""What `doctor --ranks` does: it examines a cluster, and names what to fix."""
