"""The bodies that the server takes, as in OpenAI's interface and vLLM's additions to it."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from moe_runtime.generation.sequence import Sampling
from moe_runtime.serving.unsupported import CHAT_FIELDS, COMPLETION_FIELDS, MESSAGE_FIELDS, given_fields

_MOST_STOPS, _MOST_LOGPROBS, _SPARE_CONTAINERS = 16, 20, 1024
_Item = TypeVar("_Item")
# Left to itself, pydantic makes an error for each wrong item of a list or dict, in each alternative of a union.
_List = Annotated[list[_Item], Field(fail_fast=True)]
_TEXTS, _ID_LISTS = TypeAdapter(_List[str]), TypeAdapter(_List[_List[StrictInt]])
_BIASES = TypeAdapter(_List[tuple[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]])


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": None}}


def _check_containers(data: bytes | bytearray, most: int) -> None:
    """Before parsing, which would turn the three bytes of each `{},` into some seventy."""
    if data.count(b"{") + data.count(b"[") <= most:
        return
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)  # each quote left bounds a string
    is_text = np.logical_xor.accumulate(codes == ord('"'))
    if (found := np.count_nonzero(((codes == ord("{")) | (codes == ord("["))) & ~is_text)) > most:
        raise ApiError(400, f"the body has {found} objects and lists; it may have {most}")


class _Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _StreamOptions(_Fields):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(_Fields):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]]

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=128)
    stop: _List[Annotated[str, Field(min_length=1, max_length=256)]] = []
    stop_token_ids: _List[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    add_special_tokens: bool = True
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    seed: int | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    logit_bias: dict[int, float] = {}

    @classmethod
    def parse(cls, data: bytes | bytearray, max_length: int, max_queue: int) -> Self:
        _check_containers(data, 3 * max_length + max_queue + _SPARE_CONTAINERS)  # 3 in a message; 1 in a prompt
        try:
            return cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"), context=max_length)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            place = ".".join(map(str, first["loc"])) or "the body"
            raise ApiError(400, f"{place}: {first['msg'].removeprefix('Value error, ')}") from None

    @model_validator(mode="before")
    @classmethod
    def _given(cls, fields: Any) -> Any:
        return given_fields(fields, cls.unsupported)

    @field_validator("stop", mode="before")
    @classmethod
    def _stops(cls, stop: Any) -> Any:
        if isinstance(stop, list) and len(stop) > _MOST_STOPS:
            raise ValueError(f"it has {len(stop)} strings; it may have {_MOST_STOPS}")
        return stop if isinstance(stop, list) else [stop]

    @field_validator("logit_bias", mode="plain")
    @classmethod
    def _biases(cls, biases: Any) -> dict[int, float]:
        try:
            return dict(_BIASES.validate_python(biases.items()))
        except (AttributeError, ValidationError):
            raise ValueError("it must be an object from token ids to numbers from -100 to 100") from None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.most_tokens is not None and self.min_tokens > self.most_tokens:
            raise ValueError(f"min_tokens is {self.min_tokens}; it must be at most max_tokens, {self.most_tokens}")
        if not (self.skip_special_tokens or self.spaces_between_special_tokens):
            raise ValueError("spaces_between_special_tokens is not supported; it must be left out or true")
        return self

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens

    @property
    def likeliest(self) -> int | None:
        """How many of the likeliest tokens to give in each place. None asks for no log-probabilities."""
        raise NotImplementedError

    def sampling(self, choice: int, end_tokens: frozenset[int] = frozenset()) -> Sampling:
        """`end_tokens` are those that `min_tokens` holds off."""
        seed = None if self.seed is None else self.seed % 2**64 << 7 | choice
        names = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"
        options = {name: getattr(self, name) for name in (*names, "logit_bias", "min_tokens")}
        return Sampling(seed, top_k=max(self.top_k, 0), end_tokens=end_tokens, **options)


class CompletionBody(Body):
    unsupported = COMPLETION_FIELDS

    prompt: list[Any]  # of texts, or of lists of ids
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)

    @property
    def likeliest(self) -> int | None:
        return self.logprobs

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens is 0; without echo it must be at least 1")
        return self

    @field_validator("prompt", mode="before")
    @classmethod
    def _prompts(cls, prompt: Any) -> list[Any]:
        is_one = not isinstance(prompt, list) or not prompt or isinstance(prompt[0], int)
        prompts = [prompt] if is_one else prompt
        try:
            return (_TEXTS if isinstance(prompts[0], str) else _ID_LISTS).validate_python(prompts)
        except ValidationError:
            raise ValueError("it must be a text, a list of token ids, or a list of either") from None


class _Part(_Fields):
    type: Literal["text"]
    text: str


class _Message(_Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _List[_Part]
    name: str | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _given(cls, fields: Any) -> Any:
        return given_fields(fields, MESSAGE_FIELDS)

    @field_validator("content", mode="before")
    @classmethod
    def _parts(cls, content: Any) -> Any:
        return content if isinstance(content, list) else [{"type": "text", "text": content}]

    def plain(self) -> dict[str, str]:
        """For a chat template. Templates know the reasoning under either name."""
        reasoning = self.reasoning or self.reasoning_content
        more = {"name": self.name, "tool_call_id": self.tool_call_id}
        more |= {"reasoning": reasoning, "reasoning_content": reasoning}
        role, text = "system" if self.role == "developer" else self.role, "".join(part.text for part in self.content)
        return {"role": role, "content": text, **{name: value for name, value in more.items() if value}}


class ChatBody(Body):
    unsupported = CHAT_FIELDS

    messages: _List[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOGPROBS)

    @property
    def likeliest(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @model_validator(mode="after")
    def _has_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError(f"top_logprobs is {self.top_logprobs}; logprobs must then be true")
        return self

    @field_validator("messages", mode="before")
    @classmethod
    def _few_enough(cls, messages: Any, info: ValidationInfo) -> Any:
        """Each text takes time to check and to render, and at least a token."""
        if isinstance(messages, list) and info.context:
            contents = (message.get("content") for message in messages[: info.context] if isinstance(message, dict))
            count = len(messages) + sum(len(parts[1:]) for parts in contents if isinstance(parts, list))
            if count > info.context:
                raise ValueError(f"they have {count} texts or more; the limit is {info.context} tokens")
        return messages

    @property
    def most_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
