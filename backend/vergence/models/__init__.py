"""The networks that every family shares, and how their weights are named, cut and loaded."""
