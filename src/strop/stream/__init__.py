"""Samples -> Stream: merged into a prefix tree, laid flat, and cut into micro-batches."""

from strop.stream.plan import Plan, Trunk, divide, plan_micro_batches
from strop.stream.tree import Stream, build_stream

__all__ = ["Plan", "Stream", "Trunk", "build_stream", "divide", "plan_micro_batches"]
