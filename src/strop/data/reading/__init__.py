"""What `dataset` names -> rows of cells, as they were written."""

from strop.data.reading.origins import Origin, find_origins
from strop.data.reading.row import Row

__all__ = ["Origin", "Row", "find_origins"]
