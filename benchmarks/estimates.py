"""Compares what `strop train --dry_run` estimates with real runs on a CPU. Linux only."""

import sys
import time

from environments import common_parser
from run import measure
from workloads import COMPILE, WORKLOADS

NAMES = ["sft", "dpo", "grpo", "grpo-few-shot"]
LARGEST_ERROR = 0.25  # of the memory


def main() -> int:
    parser = common_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=[*NAMES, "rm", "kto"], default=NAMES)
    parser.add_argument("--steps", type=int, help="timed steps, in place of each workload's own")
    arguments = parser.parse_args()
    measure("strop", COMPILE, arguments)
    print(
        "| Workload | Steps | Estimated GB | Measured GB | Error "
        "| Estimated seconds a step | Measured | Seconds for the dry run |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    failures = 0
    for name in arguments.workloads:
        timed = arguments.steps or WORKLOADS[name].timed_steps
        steps, started = WORKLOADS[name].warmup_steps + timed, time.perf_counter()
        estimate = measure("strop", name, arguments, steps=timed, dry_run=True)
        waited = time.perf_counter() - started
        if not (estimate and (real := measure("strop", name, arguments, steps=timed))):
            return 1
        error = estimate.peak_bytes / real.peak_bytes - 1
        failures += abs(error) > LARGEST_ERROR
        print(
            f"| `{name}` | {steps} | {estimate.peak_bytes / 1e9:.2f} | {real.peak_bytes / 1e9:.2f} "
            f"| {error:+.0%} | {estimate.seconds / steps:.1f} | {real.seconds / timed:.1f} "
            f"| {waited:.0f} |",
            flush=True,
        )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
