"""The parts of `Engine` that have a file of their own."""
