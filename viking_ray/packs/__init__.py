"""Packs: a subtree as one `.ovpack` file, in the format of OpenViking 0.5.2."""
