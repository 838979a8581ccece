"""Registers the MCP server and the hooks in the settings of coding agents."""
