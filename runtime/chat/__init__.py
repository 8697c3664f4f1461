"""Chats: messages and tools on their way into a template, and thoughts and calls on their way out of a reply."""
