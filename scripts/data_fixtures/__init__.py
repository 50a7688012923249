"""Small files from real producers, for the tests of the data path."""
