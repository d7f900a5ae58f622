"""The processes of one job. Importing this package does not import torch."""

from strop.ranks.group import ALONE, RankLostError, Ranks, agreed, balance, is_agreed

__all__ = ["ALONE", "RankLostError", "Ranks", "agreed", "balance", "is_agreed"]
