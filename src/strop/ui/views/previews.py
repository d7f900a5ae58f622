"""What is known before a run starts: `strop data --summary` and `strop train --dry_run --json`."""

from strop.runs.completions import grouped
from strop.runs.folder import Record
from strop.training.dry_run.estimate import NO_SIGNAL
from strop.ui.folders import Folders
from strop.ui.markup import Html, duration, escaped, figures, notice, table, tag
from strop.ui.views.rollouts import group_view
from strop.ui.words import t

SIDES = {None: None, True: t("preferred"), False: t("not preferred")}


def data_view(summary: Record, folders: Folders) -> Html:
    totals = [
        (t("Rows"), f"{summary['rows']:,}"),
        (t("Tokens"), f"{summary['tokens']:,}"),
        (t("Trained tokens"), f"{summary['loss_tokens']:,}"),
        (t("Longest row"), f"{summary['longest']:,}"),
        (t("Saved by shared prefixes"), f"{summary['saved_share']:.0%}"),
    ]
    problems = [
        [folders.short_name(p["place"]), p["action"], p["cause"]] for p in summary["problems"]
    ]
    return escaped(
        [
            figures(totals),
            tag("h4", t("Rows by their length in tokens")),
            _histogram(summary["histogram"]),
            bool(problems)
            and [
                tag("h4", t("{count} rows have problems", count=f"{summary['problem_count']:,}")),
                table([t("Where"), t("What happens"), t("Why")], problems),
            ],
            tag(
                "h4",
                t("Trained tokens are highlighted")
                if summary["loss_tokens"]
                else t("The first rows, as the model reads them"),
            ),
            (_sample(sample, folders) for sample in summary["samples"]),
        ]
    )


def estimate_view(estimate: Record, folders: Folders) -> Html:
    peak, available = (estimate[name] / 1e9 for name in ("peak_bytes", "available_bytes"))
    totals = [
        (t("Rows"), f"{estimate['rows']:,}"),
        (t("Tokens"), f"{estimate['tokens']:,}"),
        (t("Steps"), f"{estimate['steps']:,}"),
        (t("Time"), f"≈ {duration(estimate['seconds'])}"),
        (t("Peak memory"), f"≈ {peak:.1f} / {available:.1f} GB"),
        (t("Device"), f"{estimate['device']}, {estimate['dtype']}"),
    ]
    silent = t(
        "No sampled group has any signal: the rewards are all equal, so nothing would be learnt."
    )
    return escaped(
        [
            figures(totals),
            estimate["has_signal"] is False and notice(silent, kind="warning"),
            (notice(note) for note in estimate["notes"] if note != NO_SIGNAL),
            map(group_view, grouped(estimate["groups"])),
        ]
    )


def _histogram(bins: list[list[int]]) -> Html:
    highest = max(count for _, _, count in bins)
    bars = (
        tag(
            "div",
            tag("small", f"{count:,}"),
            tag("span", style=f"height: {70 * count / highest:.1f}px"),
            tag("small", f"{least:,}"),
            title=f"{least:,} - {most:,}",
        )
        for least, most, count in bins
    )
    return tag("div.histogram", bars)


def _sample(sample: Record, folders: Folders) -> Html:
    pieces = (tag("mark", text) if is_trained else text for text, is_trained in sample["pieces"])
    head = tag(
        "header", tag("small", folders.short_name(sample["place"])), SIDES[sample["preferred"]]
    )
    return tag("div.card.sample", head, tag("div.text", pieces))
