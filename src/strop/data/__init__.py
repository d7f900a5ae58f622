"""Files -> Conversation -> Sample."""
