"""`nproc` and torchrun: each rank has a whole model, and a share of the rows."""

from collections.abc import Callable
from functools import partial

from strop.options.inference import JobOptions
from strop.options.scaling import launched_size
from strop.ranks import ALONE, Ranks
from strop.ranks.joining import Seat, joined, take_gpu
from strop.ranks.spawning import check_rereadable, run_on_ranks

PATIENCE = 30 * 86_400  # seconds. The first rank may be scoring, and a dead one is seen at once.
GRACE = 10  # seconds for the others, once one has failed. They have nothing to save.


def on_ranks[Given: JobOptions, T](work: Callable[[Given, Ranks], T], options: Given) -> T:
    """Ranks exchange only lines, so their group is on the CPU whatever their device is."""
    if (launched_size() or options.nproc) == 1:
        return work(options, ALONE)
    check_rereadable(options.val_dataset or options.dataset)
    placed = partial(_on_own_device, work, options)
    if launched_size():
        with joined(Seat.from_launcher(), "cpu", PATIENCE) as ranks:
            return placed(ranks)
    return run_on_ranks(placed, options.nproc, "cpu", PATIENCE, GRACE)


def _on_own_device[Given: JobOptions, T](
    work: Callable[[Given, Ranks], T], options: Given, ranks: Ranks
) -> T:
    gpu = take_gpu(ranks.local_rank, ranks.local_size, options.device, _engine_width(options))
    return work(options.model_copy(update={} if gpu is None else {"device": f"cuda:{gpu}"}), ranks)


def _engine_width(o: JobOptions) -> int:
    """The GPUs that one engine takes, from `device` on."""
    vllm = o.vllm_tensor_parallel_size * o.vllm_pipeline_parallel_size * o.vllm_data_parallel_size
    copies = 1 if o.sglang_enable_dp_attention else o.sglang_dp_size
    sglang = o.sglang_tp_size * o.sglang_pp_size * copies
    return {"vllm": vllm, "sglang": sglang, "lmdeploy": o.lmdeploy_tp}.get(o.infer_backend, 1)
