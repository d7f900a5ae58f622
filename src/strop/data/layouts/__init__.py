"""A row's cells -> Conversation."""

from strop.data.layouts.columns import Spelling
from strop.data.layouts.messages import read_messages
from strop.data.layouts.recognition import read_conversation

__all__ = ["Spelling", "read_conversation", "read_messages"]
