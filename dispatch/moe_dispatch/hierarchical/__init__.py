"""The `hierarchical` transport: over the network once for each node, and then by `peer`'s stores within it."""
