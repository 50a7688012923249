"""Each producer writes a checkpoint, and returns the values that its own code decodes from it, by stored name."""
