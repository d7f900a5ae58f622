"""Where a run's metrics go, beside its folder."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from strop.options.base import OneOrMany, Options

TrackerName = Literal["tensorboard", "wandb", "mlflow"]


def _split_names(values: list[Any]) -> list[str]:
    names = [name.strip() for value in values for name in str(value).split(",")]
    unique = list(dict.fromkeys(filter(None, names)))
    return [] if [name.lower() for name in unique] == ["none"] else unique


class ReportOptions(Options):
    """Reporting"""

    report_to: Annotated[list[TrackerName], BeforeValidator(_split_names), OneOrMany] = []
    """Trackers that also get the metrics and options: tensorboard, wandb, mlflow, or none.
    Projects, addresses and keys come from their own environment variables."""
    run_name: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None
    """The run's name in Weights & Biases and MLflow. By default, the name of the run folder."""
