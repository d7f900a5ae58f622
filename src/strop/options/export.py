from strop.options.schema import ModelOptions


class ExportOptions(ModelOptions):
    """Export"""
