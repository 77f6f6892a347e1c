"""Reports and dumps, read from the plan and its counters."""
