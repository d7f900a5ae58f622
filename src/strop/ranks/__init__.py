"""The processes of one job. Importing this package does not import torch."""

from strop.ranks.dividing import balance, group_equal
from strop.ranks.group import ALONE, RankLostError, Ranks, agreed, is_agreed

__all__ = ["ALONE", "RankLostError", "Ranks", "agreed", "balance", "group_equal", "is_agreed"]
