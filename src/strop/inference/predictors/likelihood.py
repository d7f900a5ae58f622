"""The loss on each row's own answers or text, over the tokens that training would put it on."""

from collections.abc import Iterator
from itertools import batched

from strop.data.conversation import Conversation
from strop.data.encoder import Encoder
from strop.data.length import split, truncate
from strop.data.renderer import Renderer
from strop.data.sample import Sample, make_sample
from strop.errors import StropError
from strop.inference.predictors.base import Line, Predictor, too_long
from strop.inference.rows import NumberedRow
from strop.model import load_model
from strop.options.inference import JobOptions
from strop.options.sampling import SamplingOptions
from strop.runs.folder import Record
from strop.runs.source import locate

_FROM_THE_LEFT = {"truncation_strategy": "left"}


class Likelihood(Predictor):
    ignored_options = frozenset((*SamplingOptions.model_fields, "logprobs"))

    def __init__(self, options: JobOptions) -> None:
        """No engine takes part in this."""
        own = options.model_copy(update={"infer_backend": "auto"})
        super().__init__(own if options.is_outside else options)

    def read(self, row: NumberedRow) -> Conversation:
        conversation = row.read("sft")  # which reads plain text too
        if conversation.desirable is False:
            raise StropError("its label says that the answer is bad.")
        return conversation

    def predict(self, rows: Iterator[NumberedRow]) -> Iterator[Line]:
        options, source = self.options, locate(self.options)
        model = load_model(source, Renderer(source, options), options)
        model = model.in_int8() if options.int8_weights else model
        encoder = Encoder(model.renderer, options.as_training("sft"))
        for chunk in batched(rows, options.max_batch_size):
            lines: dict[int, Record] = {}
            samples = []
            for row in chunk:
                try:
                    samples += self._samples(self.read(row), encoder)
                    lines[row.number] = {"loss": 0.0, "tokens": 0}
                except StropError as error:
                    lines[row.number] = self.failure(row, error)
            found = model.logprobs(samples, options.max_step_tokens) if samples else []
            for sample, logprobs in zip(samples, found, strict=True):
                lines[sample.row]["loss"] -= float(logprobs.sum(dtype=float))
                lines[sample.row]["tokens"] += len(logprobs)
            yield from lines.items()

    def _samples(self, conversation: Conversation, encoder: Encoder) -> list[Sample]:
        renderer, drafts = encoder.renderer, encoder.drafts(conversation)
        limit = min(self.options.max_length or renderer.context_length, renderer.context_length)
        if conversation.text is not None:
            drafts = split(drafts[0], limit, renderer.adds_bos)
        if (longest := max(len(draft.token_ids) for draft in drafts)) > limit:
            if self.options.truncate:
                left = self.options.as_training("sft").model_copy(update=_FROM_THE_LEFT)
                cut = truncate(drafts, limit, left, renderer.tokenizer.bos_token_id)
                drafts = [draft for draft in cut if draft.trains_an_answer]
            if not self.options.truncate or not drafts:
                raise too_long(longest, limit)
        return [make_sample(conversation.row, draft.token_ids, draft.trained) for draft in drafts]


class DocumentLikelihood(Likelihood):
    def read(self, row: NumberedRow) -> Conversation:
        try:
            return row.read("pt")  # where a lone prompt is a document too
        except StropError:
            return super().read(row)
