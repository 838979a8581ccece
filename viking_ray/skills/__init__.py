"""Skills: folders that tell an agent how to do a task, and the secrets that they need."""
