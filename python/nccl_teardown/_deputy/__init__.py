"""The process that acts for a rank while one of that rank's threads keeps the GIL."""
