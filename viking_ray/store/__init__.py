"""What is stored, and how a change becomes durable. docs/store-format.md describes the bytes."""
