"""What `dataset` names -> rows of cells, as they were written."""

from strop.data.reading.batches import RowBatch, read_batches
from strop.data.reading.origins import Origin, find_origins
from strop.data.reading.row import Row

__all__ = ["Origin", "Row", "RowBatch", "find_origins", "read_batches"]
