"""How `find` works: plan a query, position it in the shards, drill down through directories, and present the hits."""
