"""The built-in rewards, and what calls any reward within a deadline."""
