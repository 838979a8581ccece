"""What a coding agent runs around each turn. It must start at once, so it imports only the standard library."""
