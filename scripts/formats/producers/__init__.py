"""Each producer writes a checkpoint, and returns the weights as its library decodes them, by stored name."""
