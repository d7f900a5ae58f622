"""Each tuned kernel against its plain torch reference, forward and backward.

`devices.py` says which kernels those are.
"""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from devices import DEVICE, DTYPES, INTERPRETS, tuned_kernels
from strop.kernels import Kernels
from strop.kernels.layouts import NO_WINDOW, PAGE, Attention, LayerCache, PagedLayout, TreeLayout
from strop.kernels.reference import Factor, Matrix

TUNED, REFERENCE = tuned_kernels(), Kernels()
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def on_the_device():
    with DEVICE:
        yield


def assert_close(actual, expected, dtype):
    """Within a few roundings of the largest value. `expected` was computed in fp32."""
    tolerance = {torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}[dtype]
    scale = max(expected.abs().max().item(), 1)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=tolerance * scale)


def assert_same_op(call, inputs, dtype):
    inputs = [x.to(dtype) for x in inputs]
    results = []
    for kernels, precision in (TUNED, dtype), (REFERENCE, torch.float32):
        leaves = [x.to(precision, copy=True).requires_grad_() for x in inputs]
        outputs = call(kernels, *leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        torch.manual_seed(1)
        upstream = [torch.randn(out.shape).to(dtype).to(precision) for out in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == dtype
        assert_close(actual, expected, dtype)


@each_dtype
@given(
    rows=st.sampled_from([1, 2, 5, 7, 64, 250]),
    outputs=st.sampled_from([3, 32, 50, 200]),
    inputs=st.sampled_from([1, 17, 64, 1700]),
    rank=st.sampled_from([1, 4, 16]),
    stored=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_matrix(dtype, rows, outputs, inputs, rank, stored):
    x = torch.randn(rows, inputs).to(dtype)
    weight = torch.randn(outputs, inputs).to(stored).to(dtype)
    matrix, plain = TUNED.prepare_matrix(weight), Matrix(weight.float())
    assert_close(matrix(x), plain(x.float()), dtype)
    factors = block_diagonal(2 * rank, inputs), block_diagonal(outputs, 2 * rank)
    expected = plain.adapted(*factors)(x.float())
    for pair in zip(matrix.adapted(*factors)(x), expected, strict=True):
        assert_close(*pair, dtype)


@each_dtype
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 3, 1), (7, 50, 17), (130, 200, 1701)])
def test_int8_matrix(dtype, rows, outputs, inputs):
    x, weight = torch.randn(rows, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype)
    weight[0] = 0
    tuned, plain = TUNED.prepare_int8_matrix(weight), REFERENCE.prepare_int8_matrix(weight.float())
    factors = block_diagonal(8, inputs), block_diagonal(outputs, 8)
    exact = Matrix(weight.float())
    for matrix, inputs in (tuned, x), (plain, x.float()):
        both = matrix(inputs), matrix.adapted(*factors)(inputs)[0]
        rights = exact(x.float()), exact.adapted(*factors)(x.float())[0]
        for found, right in zip(both, rights, strict=True):
            assert (found - right).norm() < 0.02 * right.norm()


def block_diagonal(rows, columns):
    halves = (rows // 2, columns // 2), (rows - rows // 2, columns - columns // 2)
    pattern = torch.block_diag(*map(torch.ones, halves))
    return Factor(torch.randn(rows, columns) * pattern, pattern.bool())


@each_dtype
@pytest.mark.parametrize("width", [7, 64, 96])
def test_transposed_product_of_column_slices(dtype, width):
    narrow, wide = torch.randn(77, 24)[:, 3:19], torch.randn(77, 200).to(dtype)
    expected = narrow.T @ wide[:, 5 : 5 + width].float()
    assert_close(TUNED.transposed_product(narrow, wide, 5, width), expected, dtype)


@each_dtype
@pytest.mark.parametrize("width", [5, 576])
def test_norm(dtype, width):
    x, residual, weight = torch.randn(9, width), torch.randn(9, width), torch.randn(width)
    assert_same_op(lambda k, *a: k.add_rms_norm(*a, 1e-5), [x, residual, weight], dtype)
    assert_same_op(lambda k, x, w: k.add_rms_norm(x, None, w, 1e-5), [x, weight], dtype)


@each_dtype
@pytest.mark.parametrize(("tokens", "size"), [(3, 6), (40, 64)])
def test_head_norms(dtype, tokens, size):
    inputs = [torch.randn(tokens, 10, size), torch.randn(size), torch.randn(size)]
    assert_same_op(lambda k, *a: k.normalize_heads(*a, 1e-5, 2), inputs, dtype)


@each_dtype
@pytest.mark.parametrize("size", [6, 64])
def test_rope(dtype, size):
    angles = torch.randn(11, size // 2)
    qkv = torch.randn(11, 10, size)
    assert_same_op(lambda k, x: k.split_and_rotate(x, angles.cos(), angles.sin(), 2), [qkv], dtype)


@each_dtype
def test_swiglu_also_far_from_zero(dtype):
    gate_up = torch.randn(7, 202) * 3
    assert_same_op(lambda k, x: k.swiglu(x), [gate_up], dtype)
    gate_up[0, :2] = torch.tensor([-300.0, 300.0])
    assert_same_op(lambda k, x: k.swiglu(x), [gate_up], dtype)


@each_dtype
def test_nan_is_not_hidden(dtype):
    x = torch.full((2, 64), torch.nan, dtype=dtype)
    assert TUNED.swiglu(x).isnan().all()
    assert TUNED.prepare_matrix(torch.ones(3, 64, dtype=dtype))(x).isnan().all()
    assert TUNED.add_rms_norm(x, None, torch.ones(64, dtype=dtype), 1e-5)[0].isnan().all()
    logits = torch.randn(2, 100).index_fill(1, torch.tensor([40]), torch.nan)
    settings = torch.tensor([[1, 5, 0.5, 0.1, 0.5], [0, 0, 1, 0, 0.5]])
    assert TUNED.sample(logits, settings)[1].isnan().all()


@st.composite
def trees(draw):
    """Depth-first positions: each run of tokens hangs off some ancestor of the one before."""
    positions = []
    for length, back in draw(
        st.lists(st.tuples(st.integers(1, 90), st.floats(0, 1)), min_size=1, max_size=8)
    ):
        depth = int((positions[-1] + 1) * back) if positions else 0
        positions += range(depth, depth + length)
    count = len(positions)
    ends = [
        next((j for j in range(i + 1, count) if positions[j] <= positions[i]), count)
        for i in range(count)
    ]
    return TreeLayout(np.array(positions), np.array(ends))


head_shapes = st.sampled_from(
    [(1, 1, 8, 8), (3, 1, 64, 64), (4, 2, 24, 40)]
    + [(9, 3, 128, 128), (50, 1, 4, 4)] * (not INTERPRETS)
)
windows = st.sampled_from([NO_WINDOW, 1, 5, 40, 150])
softcaps = st.sampled_from([0.0, 0.0, 2.0])
LONG_FORK = TreeLayout(np.r_[:200, 130:200], np.repeat([270, 200, 270], [130, 70, 70]))

# The second root is inside a block, some of whose rows see nothing in the first chunk of keys.
TWO_LONG_ROOTS = TreeLayout(np.r_[:605, :560], np.repeat([605, 1165], [605, 560]))


@each_dtype
@given(
    layout=trees(), shape=head_shapes, window=windows, softcap=softcaps, skipped=st.floats(0, 0.9)
)
@example(layout=LONG_FORK, shape=(2, 1, 16, 16), window=NO_WINDOW, softcap=0.0, skipped=0)
@example(layout=LONG_FORK, shape=(1, 1, 24, 40), window=150, softcap=2.0, skipped=0.3)
@example(layout=TWO_LONG_ROOTS, shape=(1, 1, 9, 7), window=NO_WINDOW, softcap=0.0, skipped=0.5)
@example(layout=TWO_LONG_ROOTS, shape=(2, 1, 16, 16), window=530, softcap=0.0, skipped=0.5)
def test_tree_attention(dtype, layout, shape, window, softcap, skipped):
    heads, kv_heads, size, value_size = shape
    tokens, how = len(layout.ends), Attention(size**-0.5, window, softcap)
    q = torch.randn(tokens - int(tokens * skipped), heads, size)
    k, v = torch.randn(tokens, kv_heads, size), torch.randn(tokens, kv_heads, value_size)
    assert_same_op(lambda kernels, *a: kernels.tree_attention(*a, layout, how), [q, k, v], dtype)


def check_paged_attention(steps, shape, window, softcap, dtype):
    """Each step is its sequences' spans and their pages."""
    heads, kv_heads, size, value_size = shape
    how = Attention(size**-0.5, window, softcap)
    caches = [LayerCache(kv_heads, size, value_size, d, DEVICE) for d in (dtype, torch.float32)]
    for cache in caches:
        cache.allocate(25)
        cache.keys.fill_(torch.nan)
        cache.values.fill_(torch.nan)
    for spans, pages in steps:
        layout = PagedLayout.of(spans, pages[: len(spans)])
        sizes = (heads, size), (kv_heads, size), (kv_heads, value_size)
        qkv = [torch.randn(len(layout.slots), *part).to(dtype) for part in sizes]
        expected = REFERENCE.paged_attention(*(x.float() for x in qkv), caches[1], layout, how)
        assert_close(TUNED.paged_attention(*qkv, caches[0], layout, how), expected, dtype)


@each_dtype
@given(
    lengths=st.lists(st.tuples(st.integers(1, 100), st.integers(1, 40)), min_size=1, max_size=5),
    shape=head_shapes,
    window=windows,
    softcap=softcaps,
)
def test_paged_attention(dtype, lengths, shape, window, softcap):
    pages = np.random.default_rng(0).permutation(25).reshape(5, 5)
    steps = [(0, a) for a, _ in lengths], [(a, a + b) for a, b in lengths]
    check_paged_attention([(spans, pages) for spans in steps], shape, window, softcap, dtype)


@each_dtype
@pytest.mark.parametrize(("window", "softcap"), [(NO_WINDOW, 0.0), (513, 0.0), (600, 2.0)])
def test_paged_attention_over_several_chunks_of_keys(dtype, window, softcap):
    pages = np.random.default_rng(0).permutation(25)[None]
    steps = [([span], pages) for span in [(0, 490), (490, 700), (700, 701)]]
    check_paged_attention(steps, (1, 1, 9, 7), window, softcap, dtype)


@each_dtype
@pytest.mark.parametrize(("heads", "window"), [(7, NO_WINDOW), (2, 40)])
def test_decoding_after_shared_pages(dtype, heads, window):
    """A group of three, one that shares less with it, one alone, and one on its first token."""
    rows = [9, 8, 7, 0], [9, 8, 7, 1], [9, 8, 7, 2], [9, 3, 0, 0], [4, 5, 0, 0], [6, 0, 0, 0]
    pages, lengths = np.array(rows), (100, 96 + PAGE - 1, 97, 40, 33, 0)
    prompts = list(zip((0, 96, 96, 32, 0), lengths, strict=False))
    steps = (prompts, pages), ([(length, length + 1) for length in lengths], pages)
    check_paged_attention(steps, (heads, 1, 24, 16), window, 0.0, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocabulary", [1001, 20_000])
def test_target_logprobs(dtype, vocabulary):
    logits = (torch.randn(6, vocabulary) * 20).to(dtype)
    logits[:, : vocabulary // 2] = -torch.inf
    targets, temperature = torch.randint(vocabulary // 2, vocabulary, (6,)), torch.rand(6) + 0.5
    logprobs, gradient = REFERENCE.target_logprobs(logits.float(), targets, temperature)
    actual = TUNED.target_logprobs(logits, targets, temperature)
    assert_close(actual[0], logprobs, torch.float32)
    assert_close(actual[1], gradient, dtype)


@given(
    temperature=st.sampled_from([0, 0.5, 1, 2]),
    top_k=st.sampled_from([0, 1, 7, 5000]),
    top_p=st.sampled_from([1, 0.9, 0.3, 1e-6]),
    min_p=st.sampled_from([0, 0.05, 1]),
    vocabulary=st.just(1001),
)
@example(temperature=1, top_k=7, top_p=0.9, min_p=0.05, vocabulary=20_000)
@example(temperature=0, top_k=0, top_p=1, min_p=0, vocabulary=20_000)
@example(temperature=0.5, top_k=0, top_p=1, min_p=0, vocabulary=20_000)
def test_sample(temperature, top_k, top_p, min_p, vocabulary):
    torch.manual_seed(0)
    logits = torch.randn(4 if INTERPRETS else 16, vocabulary) * 3
    logits[:, [0, -1]] = -torch.inf
    settings = torch.tensor(
        [[temperature, top_k, top_p, min_p, u] for u in torch.rand(len(logits))]
    )
    expected = REFERENCE.sample(logits, settings)
    for pair in zip(TUNED.sample(logits, settings), expected, strict=True):
        torch.testing.assert_close(*pair)


@pytest.mark.parametrize("kernels", [TUNED, REFERENCE], ids=["tuned", "reference"])
@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_extreme_draws_never_pick_a_banned_token(kernels, uniform):
    logits = torch.randn(50, 1000)
    logits[:, :300] = logits[:, 700:] = -torch.inf
    tokens, logprobs, _ = kernels.sample(logits, torch.tensor([[1, 0, 1, 0, uniform]] * 50).float())
    assert ((tokens >= 300) & (tokens < 700)).all()
    assert logprobs.isfinite().all()
