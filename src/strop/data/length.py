"""Makes drafts fit a length. A cut answer never ends in a terminator."""

from collections.abc import Sequence

from strop.data.draft import Draft, Span
from strop.options import DataOptions


def split(document: Draft, limit: int, adds_bos: bool) -> list[Draft]:
    """Parts that overlap by one token, so that every token is predicted once."""
    ids = document.token_ids
    head = ids[: adds_bos and limit > 2]
    parts, step = [ids[:limit]], limit - 1 - len(head)
    parts += [head + ids[at - 1 : at + step] for at in range(limit, len(ids), step)]
    starts = [1] + [1 + len(head)] * (len(parts) - 1)
    return [
        Draft(part, [Span(start, len(part))]) for part, start in zip(parts, starts, strict=True)
    ]


def truncate(drafts: list[Draft], limit: int, options: DataOptions, bos: int | None) -> list[Draft]:
    """One row's drafts. Some may be left with nothing to train on."""
    longest = max(drafts, key=lambda draft: len(draft.token_ids))
    is_pair = len({draft.preferred for draft in drafts}) > 1
    cut = []
    for draft in drafts:
        guide = longest if is_pair else draft  # a pair's answers must keep one prompt
        if len(guide.token_ids) <= limit:
            kept = [(0, limit)]
        elif options.truncation_strategy == "balanced":
            kept = _balanced(guide, limit, from_last=options.mask_history)
        elif options.truncation_strategy == "left":
            kept = _end(guide.token_ids, limit, bos)
        else:
            kept = [(0, limit)]
        cut.append(_keep(draft, kept))
    return cut


def keep_end(ids: list[int], limit: int, bos: int | None) -> list[int]:
    if len(ids) <= limit:
        return ids
    return [token for first, last in _end(ids, limit, bos) for token in ids[first:last]]


def _end(ids: Sequence[int], limit: int, bos: int | None) -> list[tuple[int, int]]:
    """The last tokens, after any BOS token."""
    head = int(ids[0] == bos)
    return [(0, head), (len(ids) - limit + head, len(ids))]


def _balanced(draft: Draft, limit: int, from_last: bool) -> list[tuple[int, int]]:
    """Turn by turn, as LLaMA-Factory does: a part under half of the room left stays whole."""
    answers = [span for span in draft.spans if span.is_answer]
    turns = list(zip([0, *(span.end for span in answers)], answers, strict=False))
    kept, room = [], limit
    for position, (start, end, *_) in reversed(turns) if from_last else turns:
        prompt, answer = start - position, end - start
        if 2 * answer >= room:
            share = room - prompt if 2 * prompt < room else room * answer // (prompt + answer)
            answer = min(answer, share)
        prompt = min(prompt, room - answer)
        kept += [(position, position + prompt), (start, start + answer)]
        room -= prompt + answer
    return sorted(kept)


def _keep(draft: Draft, ranges: list[tuple[int, int]]) -> Draft:
    """An answer that loses its start, or all that came before it, loses its loss."""
    ids = draft.token_ids[:0]
    spans = []
    for first, last in ranges:
        shift = len(ids) - first
        for span in draft.spans:
            start, end = max(span.start, first, 1 - shift), min(span.end, last)
            if start < end and (start == span.start or not span.is_answer):
                spans.append(span._replace(start=start + shift, end=end + shift))
        ids += draft.token_ids[first:last]
    return Draft(ids, spans, draft.preferred)
