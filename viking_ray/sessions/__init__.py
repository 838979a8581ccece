"""Conversations: their live messages, their archives, and the transcripts by which those are found."""
