"""The searchable copy of a tree: vectors and keyword postings, sharded by path."""
