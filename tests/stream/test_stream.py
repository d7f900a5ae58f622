import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.data.sample import make_sample
from strop.stream import Trunk, build_stream, plan_micro_batches
from support import sample_trees


def streams_of(plan):
    for piece in plan:
        yield from (
            [piece.prefix, *streams_of(piece.branches)] if isinstance(piece, Trunk) else [piece]
        )


@settings(max_examples=200)
@given(sample_trees())
def test_each_prefix_is_there_once_and_predictors_see_exactly_their_own(samples):
    stream = build_stream(samples)
    prefixes = {tuple(s.inputs[: end + 1]) for s in samples for end in range(len(s.inputs))}
    assert len(stream.token_ids) == len(prefixes)
    contexts = [s.token_ids[:index] for s in stream.samples for index in s.loss_indices]
    for token, context in zip(stream.predictors, contexts, strict=True):
        ancestors = np.flatnonzero(stream.ends[: token + 1] > token)
        assert stream.token_ids[ancestors].tolist() == context.tolist()
        assert stream.positions[ancestors].tolist() == list(range(len(context)))


@settings(max_examples=200)
@given(sample_trees(most=12), st.integers(1, 200), st.booleans())
def test_a_plan_has_each_sample_once_within_the_budget(samples, budget, share):
    streams = list(streams_of(plan_micro_batches(samples, budget, share)))
    assert sorted(s.row for stream in streams for s in stream.samples) == [s.row for s in samples]
    assert all(len(stream.token_ids) <= budget for stream in streams if len(stream.samples) > 1)


def test_shared_prompts_are_computed_once_even_across_micro_batches():
    examples = list(range(100))
    samples = [
        make_sample(0, [*examples, *[200 + prompt] * 30, *[300 + answer] * 50], [(130, 180)])
        for prompt in range(4)
        for answer in range(8)
    ]
    streams = list(streams_of(plan_micro_batches(samples, budget=120)))
    distinct = len(build_stream(samples).token_ids)
    # Only the token that predicts an answer's start is repeated, once per micro-batch.
    assert distinct <= sum(len(stream.token_ids) for stream in streams) <= distinct + len(streams)
