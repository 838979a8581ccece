"""How the turns of an archive become memories, and how a memory is forgotten."""
