"""From a file's bytes to its text, passages, terms and abstract. No path or file name enters any of them."""
