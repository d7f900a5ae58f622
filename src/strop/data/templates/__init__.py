"""Conversation -> text, through any chat template."""

from strop.data.templates.choice import install_template
from strop.data.templates.template import ChatTemplate

__all__ = ["ChatTemplate", "install_template"]
