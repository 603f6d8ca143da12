"""Chats and texts: what the loss sees is not what was written."""
