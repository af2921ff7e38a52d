"""Chats as samples: their layouts, the model's template, and their tokens."""
