"""What a model is given: the tools, the MCP server that offers them, and a small agent that uses them."""
