"""How a store is looked after: checkpoints and vacuum, checks, and copies."""
