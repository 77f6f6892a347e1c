"""From the user's samples and overrides to ranges of shapes."""
