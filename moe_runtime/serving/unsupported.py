"""The fields of OpenAI's and vLLM's requests that would change an answer, and that the server does not follow."""

import json
from typing import Any

# Each with the values, besides null, that ask for nothing.
_REQUEST_FIELDS: dict[str, tuple[Any, ...]] = {
    # More in the answer than its text
    "audio": (),
    "logprob_token_ids": ([],),
    "modalities": (["text"], []),
    "moderation": (),
    "prompt_logprobs": (),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_weight_versions": (False,),
    # Tools
    "function_call": ("none", "auto"),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "web_search_options": (),
    # Constraints. vLLM's `structured_outputs` has replaced the `guided_` fields, which clients still send.
    "allowed_token_ids": (),
    "bad_words": ([],),
    "guided_choice": ([],),
    "guided_grammar": ("",),
    "guided_json": (),
    "guided_regex": ("",),
    "response_format": ({"type": "text"},),
    "structural_tag": ("",),
    "structured_outputs": ({},),
    # Other ways to decode
    "best_of": (1,),
    "logits_processors": ([],),
    "repetition_detection": ({},),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # Reasoning
    "reasoning_effort": (),
    "thinking_token_budget": (-1,),
    "verbosity": ("medium",),
    # Other prompts
    "chat_template": (),
    "documents": ([],),
    "ec_transfer_params": ({},),
    "kv_transfer_params": ({},),
    "prompt_embeds": ([],),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
}
COMPLETION_FIELDS = _REQUEST_FIELDS | {"include_reasoning": (True,), "top_logprobs": (0,)}
CHAT_FIELDS = _REQUEST_FIELDS | {"echo": (False,)}
MESSAGE_FIELDS: dict[str, tuple[Any, ...]] = {"audio": (), "function_call": (), "tool_calls": ([],), "tools": ([],)}


def given_fields(fields: Any, unsupported: dict[str, tuple[Any, ...]]) -> Any:
    """Without the nulls, which stand for defaults. Raises if one asks for what is unsupported."""
    if not isinstance(fields, dict):
        return fields
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(unsupported.keys() & fields.keys()):
        value, neutral = fields[name], unsupported[name]
        if not any(type(value) is type(idle) and value == idle for idle in neutral):  # to Python, 0 is False
            allowed = " or ".join(["left out", *map(json.dumps, neutral)])
            raise ValueError(f"{name} is not supported; it must be {allowed}")
    return fields
