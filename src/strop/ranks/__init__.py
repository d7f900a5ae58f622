"""The processes of one job. Importing this package does not import torch."""

from strop.ranks.group import ALONE, RankLostError, Ranks, balance

__all__ = ["ALONE", "RankLostError", "Ranks", "balance"]
