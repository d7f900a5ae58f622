from strop.options.tasks import TaskOptions


class ChatOptions(TaskOptions):
    """Chat"""


class InferOptions(TaskOptions):
    """Batch inference"""


class EvalOptions(TaskOptions):
    """Evaluation"""
