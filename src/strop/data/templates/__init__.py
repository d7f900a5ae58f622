"""Conversation -> text, through any chat template."""
