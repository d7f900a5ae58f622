from strop.options.tasks import TaskOptions


class ServeOptions(TaskOptions):
    """Server"""
