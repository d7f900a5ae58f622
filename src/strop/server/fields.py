"""Each endpoint's request. A field that is not declared here is refused."""

from itertools import islice
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from strop.errors import suggestion
from strop.server.errors import ApiError

MOST_COMPLETIONS, MOST_INPUTS = 128, 2048  # in one request, as at OpenAI
MOST_FIELDS = 100  # more than any object has, so one of the first so many is refused
T = TypeVar("T")
# An error for each of a million wrong items would take gigabytes, and stall all other clients.
Many = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Annotated[Many[StrictInt], Field(min_length=1)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Texts = Annotated[Many[str | TokenIds], Field(min_length=1, max_length=MOST_INPUTS)]
Inputs = str | TokenIds | Texts
Messages = Annotated[Many[dict[str, Any]], Field(min_length=1)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return dict(islice((item for item in given.items() if item[1] is not None), MOST_FIELDS))

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            # Unlike `json`, this refuses half a character and very deep nesting.
            return cls.model_validate(from_json(body, allow_inf_nan=False))
        except ValidationError as error:
            raise cls._refusal(error) from None
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None

    @classmethod
    def _refusal(cls, error: ValidationError) -> ApiError:
        # Each member of a union complains, and the one that got deepest knows best.
        problems = error.errors(include_url=False, include_input=False)
        problem = max(problems, key=lambda one: len(one["loc"]))
        if not problem["loc"]:
            return ApiError(400, "The body should be a JSON object.")
        name, last = (str(problem["loc"][index])[:80] for index in (0, -1))
        if problem["type"] == "extra_forbidden":
            hint = suggestion(last, cls.model_fields) if name == last else ""
            return ApiError(400, f"The field '{last}' is not supported.{hint}", name)
        if problem["type"] == "missing":
            return ApiError(400, f"The field '{last}' is required.", name)
        return ApiError(400, f"The field '{name}' is not valid: {problem['msg']}.", name)


class ModelFields(Fields):
    model: str | None = None
    user: str | None = None  # a label, which asks for nothing


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    content: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # a schema is always enforced


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationFields(ModelFields):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Field(ge=1, le=MOST_COMPLETIONS)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    stop: Stop | Annotated[Many[Stop], Field(max_length=16)] = []
    ignore_eos: bool = False
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[Annotated[int, Field(ge=0)], Bias], Field(fail_fast=True)] = {}
    response_format: ResponseFormat | None = None

    @property
    def may_force_a_format(self) -> bool:
        return bool(self.response_format or getattr(self, "tools", None))


class Function(Fields):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictBool = False


class ToolFields(Fields):
    type: Literal["function"]
    function: Function


def _checked(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool stays as it was written: a template shows its keys in their order, as in training."""
    ToolFields.model_validate(tool)
    return tool


CheckedTool = Annotated[dict[str, Any], AfterValidator(_checked)]


class ChatFields(GenerationFields):
    messages: Messages
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[Many[CheckedTool], Field(max_length=128)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolFields = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    # These hold as they are, or are labels.
    modalities: Many[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class CompletionFields(GenerationFields):
    prompt: Inputs
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda n: None if n is False else n)] = (
        None
    )
    echo: bool = False
    best_of: int | None = None


class TaskFields(ModelFields):
    truncate: bool = False


class InputFields(TaskFields):
    input: Inputs | None = None
    messages: Messages | None = None


class EmbeddingFields(InputFields):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


class Document(Fields):
    text: str


class RerankFields(TaskFields):
    query: str
    documents: Annotated[Many[str | Document], Field(min_length=1, max_length=MOST_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True


def listed(inputs: Inputs) -> list[Any]:
    """One text, or one list of token ids, becomes a list of one."""
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else inputs
