"""Graph rewrites and partitioning. Nothing here builds or runs an engine."""
