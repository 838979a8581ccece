"""Three Ray nodes over MinIO, a mixed load, seeded faults, and a checker of what the clients saw."""
