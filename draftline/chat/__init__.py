"""Chats: messages and templates on the way in, reasoning and tool calls on the way out."""
