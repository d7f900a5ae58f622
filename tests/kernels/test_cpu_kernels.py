"""Each tuned CPU kernel against its plain torch reference, forward and backward."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strop.kernels import Kernels
from strop.kernels.cpu import cpu_kernels
from strop.kernels.cpu.matmul import OneDnnMatrix, has_native_bfloat16
from strop.kernels.cpu.panels import PanelMatrix
from strop.kernels.layouts import NO_WINDOW, PAGE, Attention, LayerCache, PagedLayout, TreeLayout
from strop.kernels.reference import Factor, Matrix

TUNED, REFERENCE = cpu_kernels(), Kernels()
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def assert_close(actual, expected, dtype):
    """Within a few roundings of the largest value. `expected` was computed in fp32."""
    tolerance = 1e-5 if dtype is torch.float32 else 2**-6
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
@pytest.mark.parametrize("layout", [PanelMatrix, OneDnnMatrix])
@given(
    rows=st.sampled_from([1, 2, 5, 7, 64, 250]),
    outputs=st.sampled_from([3, 32, 50, 200]),
    inputs=st.sampled_from([1, 17, 64, 1700]),
    rank=st.sampled_from([1, 4, 16]),
    stored=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_matrix(layout, dtype, rows, outputs, inputs, rank, stored):
    if layout is OneDnnMatrix and (
        not torch.backends.mkldnn.is_available()
        or (dtype is torch.bfloat16 and not has_native_bfloat16())
    ):
        pytest.skip("oneDNN can't run this dtype on this processor")
    x = torch.randn(rows, inputs).to(dtype)
    weight = torch.randn(outputs, inputs).to(stored).to(dtype)
    matrix, plain = layout(weight), Matrix(weight.float())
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
    # The inputs are int16 in any dtype.
    assert_close(tuned(x), plain(x.float()), torch.bfloat16)
    assert_close(
        tuned.adapted(*factors)(x)[0], plain.adapted(*factors)(x.float())[0], torch.bfloat16
    )
    exact = x.float() @ weight.float().T
    assert (plain(x.float()) - exact).norm() < 0.02 * exact.norm()


def test_a_replay_follows_its_inputs():
    x, norm, matrix = torch.randn(3, 8), torch.randn(8), PanelMatrix(torch.randn(5, 8))

    def forward():
        return matrix(TUNED.add_rms_norm(x.T.contiguous().T + 1, None, norm, 1e-5)[0]).mul_(2)[1:]

    def branching():
        return x + 1 if x.sum() > 0 else x - 1

    with torch.no_grad():
        for function in (forward, branching):
            replay = TUNED.record(function)[1]
            for sign in (1, -1):
                x.copy_(sign * torch.rand(3, 8))
                assert torch.equal(replay(), function())


def block_diagonal(rows, columns):
    halves = (rows // 2, columns // 2), (rows - rows // 2, columns - columns // 2)
    pattern = torch.block_diag(*map(torch.ones, halves))
    return Factor(torch.randn(rows, columns) * pattern, pattern.bool())


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
@pytest.mark.parametrize("kind", ["normal", "parallel", "outlier"])
def test_integer_products_are_as_precise_as_bfloat16(kind, scale):
    """Parallel vectors give the largest sums, and an outlier the coarsest steps."""
    x, weight = torch.randn(8, 3000), torch.randn(64, 3000)
    if kind == "parallel":
        x, weight = torch.ones_like(x), -torch.ones_like(weight)
    if kind == "outlier":
        x[:, 7] = 1000
    x, weight = (x * scale).bfloat16(), weight.bfloat16()
    exact = x.double() @ weight.double().T
    assert (PanelMatrix(weight)(x).double() - exact).norm() <= 2**-8 * exact.norm()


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
    assert PanelMatrix(torch.ones(3, 64, dtype=dtype))(x).isnan().all()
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


head_shapes = st.sampled_from([(1, 1, 8, 8), (9, 3, 64, 64), (4, 2, 24, 40), (50, 1, 4, 4)])
windows = st.sampled_from([NO_WINDOW, 1, 5, 40])


@each_dtype
@given(layout=trees(), shape=head_shapes, window=windows, skipped=st.floats(0, 0.9))
def test_tree_attention(dtype, layout, shape, window, skipped):
    heads, kv_heads, size, value_size = shape
    tokens, how = len(layout.ends), Attention(size**-0.5, window)
    q = torch.randn(tokens - int(tokens * skipped), heads, size)
    k, v = torch.randn(tokens, kv_heads, size), torch.randn(tokens, kv_heads, value_size)
    assert_same_op(lambda kernels, *a: kernels.tree_attention(*a, layout, how), [q, k, v], dtype)


@each_dtype
@given(
    lengths=st.lists(st.tuples(st.integers(1, 100), st.integers(1, 40)), min_size=1, max_size=5),
    shape=head_shapes,
    window=windows,
    softcap=st.sampled_from([0.0, 2.0]),
)
def test_paged_attention(dtype, lengths, shape, window, softcap):
    heads, kv_heads, size, value_size = shape
    how, pages = Attention(size**-0.5, window, softcap), torch.randperm(25).view(5, 5).numpy()
    shapes = (kv_heads, 25, size, PAGE), (kv_heads, 25, PAGE, value_size + -value_size % PAGE)
    tuned_cache, plain_cache = (
        LayerCache(*(torch.full(shape, torch.nan, dtype=precision) for shape in shapes))
        for precision in (dtype, torch.float32)
    )
    for spans in [(0, a) for a, _ in lengths], [(a, a + b) for a, b in lengths]:
        owners = np.repeat(np.arange(len(spans)), [end - start for start, end in spans])
        positions = np.concatenate([np.arange(*span) for span in spans])
        slots = pages[owners, positions // PAGE] * PAGE + positions % PAGE
        starts = np.searchsorted(owners, np.arange(len(spans) + 1))
        layout = PagedLayout(starts, positions, slots, pages[: len(spans)])
        sizes = (heads, size), (kv_heads, size), (kv_heads, value_size)
        qkv = [torch.randn(len(slots), *part).to(dtype) for part in sizes]
        expected = REFERENCE.paged_attention(*(x.float() for x in qkv), plain_cache, layout, how)
        assert_close(TUNED.paged_attention(*qkv, tuned_cache, layout, how), expected, dtype)


def test_target_logprobs():
    logits, targets = torch.randn(6, 1001) * 20, torch.randint(1, 1001, (6,))
    logits[:, 0] = -torch.inf
    temperature = torch.rand(6) + 0.5
    expected = REFERENCE.target_logprobs(logits, targets, temperature)
    for pair in zip(TUNED.target_logprobs(logits, targets, temperature), expected, strict=True):
        assert_close(*pair, torch.float32)


@given(
    temperature=st.sampled_from([0, 0.5, 1, 2]),
    top_k=st.sampled_from([0, 1, 7, 5000]),
    top_p=st.sampled_from([1, 0.9, 0.3, 1e-6]),
    min_p=st.sampled_from([0, 0.05, 1]),
)
def test_sample(temperature, top_k, top_p, min_p):
    torch.manual_seed(0)
    logits = torch.randn(16, 1001) * 3
    logits[:, [0, -1]] = -torch.inf
    settings = torch.tensor([[temperature, top_k, top_p, min_p, u] for u in torch.rand(16)])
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
