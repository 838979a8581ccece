"""From a file as people save it to text that can be read and searched."""
