"""Where a run's metrics go, beside its folder."""

from strop.options.base import Options


class ReportOptions(Options):
    """Reporting"""
