"""Finds a model's files, and turns prompts into its tokens and back."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GenerationConfig

from moe_runtime.loading.catalog import Catalog
from moe_runtime.loading.config import meta_model, read_config
from moe_runtime.loading.dense import dense_names
from moe_runtime.loading.shards import Shards
from moe_runtime.models.names import sources_of
from moe_runtime.models.parallelize import experts_modules

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHTS = ["model*.safetensors"]
_READ_WITH_WEIGHTS = "config.json", "generation_config.json", "model.safetensors.index.json"


def _download(name: str, patterns: list[str]) -> str:
    try:
        return snapshot_download(name, allow_patterns=patterns)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"model is {name!r}, which is no folder and could not be downloaded: {cause}") from error


def find_model(model: str) -> tuple[Path, bool]:
    """A folder with at least the model's small files, and whether `model` names that folder."""
    local = os.path.expanduser(model)
    folder = Path(local if (is_local := os.path.isdir(local)) else _download(model, _SMALL_FILES)).absolute()
    if not (folder / "config.json").is_file():
        raise ValueError(f"model is {model!r}, which has no config.json; it must be a transformers checkpoint")
    return folder, is_local


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


class Checkpoint:
    """A hub name or a folder. A model that cannot run is refused before its weights are downloaded."""

    def __init__(self, model: str) -> None:
        self._name, (self._folder, self._has_weights) = model, find_model(model)
        self._is_folder = self._has_weights
        config, quantization = read_config(self._folder, None if self._is_folder else model)
        self.experts = len(experts_modules(probe := meta_model(config))[0].down_proj)  # in a layer
        if self._is_folder and self._weights():  # or else the ranks compare the sizes
            dense_names(catalog := Catalog(Shards(self._folder, None), quantization), sources_of(catalog, probe), probe)
        self.probe = probe  # the model on the meta device
        self.config = config.get_text_config()
        self.positions: int | None = getattr(self.config, "max_position_embeddings", None)
        self.tokenizer = AutoTokenizer.from_pretrained(self._folder, config=config, trust_remote_code=False)
        if (self._folder / "generation_config.json").is_file():
            end = GenerationConfig.from_pretrained(self._folder).eos_token_id
        else:
            end = GenerationConfig.from_model_config(config).eos_token_id
        end = self.tokenizer.eos_token_id if end is None else end
        self.end_tokens: list[int] = [end] if isinstance(end, int) else list(end or [])

    def folder_with_weights(self) -> str:
        if not self._has_weights:  # once, since the hub may have another revision by the end of a long run
            self._folder, self._has_weights = Path(_download(self._name, _SMALL_FILES + _WEIGHTS)).absolute(), True
        return str(self._folder)

    def name_for_ranks(self, is_here: bool) -> str:
        """Ranks on other nodes download a hub's model themselves, and have to see a folder at the same path."""
        return self.folder_with_weights() if is_here or self._is_folder else self._name

    def digest(self) -> str:
        """Changes with the configuration and the weights, and not with their folder."""
        folder = Path(self.folder_with_weights())
        if not (weights := self._weights()):
            raise ValueError(f"model is {self._name!r}, which has no model*.safetensors; it must have such weights")
        self._stamps = self._read_stamps()
        self._digests = self._read_digests()
        return hashlib.sha256(b"".join(self._digests[path] for path in (folder / "config.json", *weights))).hexdigest()

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises unless the files are, for the whole of the block, those that `digest` has read."""
        if (stamps := self._read_stamps()) != self._stamps:  # they may only have been touched, or put back
            self._check_same(self._digests, self._read_digests())
            self._stamps = stamps
        try:
            yield
        except Exception:
            self._check_same(stamps, self._read_stamps())  # the likelier cause
            raise
        self._check_same(stamps, self._read_stamps())

    def _weights(self) -> list[Path]:
        return sorted(path for pattern in _WEIGHTS for path in self._folder.glob(pattern))

    def _files(self) -> list[Path]:
        return [
            path for path in (*(self._folder / name for name in _READ_WITH_WEIGHTS), *self._weights()) if path.is_file()
        ]

    def _read_stamps(self) -> dict[Path, tuple[int, ...]]:
        states = {path: path.stat() for path in self._files()}
        return {path: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in states.items()}

    def _read_digests(self) -> dict[Path, bytes]:
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(files := self._files(), pool.map(_file_digest, files), strict=True))

    def _check_same(self, before: dict[Path, Any], now: dict[Path, Any]) -> None:
        if path := next((path for path in before | now if before.get(path) != now.get(path)), None):
            raise ValueError(
                f"{path} has changed since the run started; the model must stay as it was until the run ends. "
                "With the original as --model, --resume goes on from the last checkpoint"
            )

    def encode(self, prompt: str, chat: bool, new_tokens: int) -> list[int]:
        tokenizer, shown = self.tokenizer, repr(prompt if len(prompt) < 40 else prompt[:37] + "...")
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise ValueError(f"the prompt {shown} is not valid UTF-8")
        if chat:
            if not tokenizer.chat_template:
                raise ValueError(f"--chat was given, but {self._name} has no chat template")
            turn = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        tokens: list[int] = tokenizer(prompt, add_special_tokens=not chat).input_ids
        if not tokens and (prompt or tokenizer.bos_token_id is None):
            raise ValueError(f"the prompt {shown} has no tokens in {self._name}'s tokenizer; it must have at least one")
        tokens = tokens or [tokenizer.bos_token_id]
        if self.positions and len(tokens) + new_tokens > self.positions:
            raise ValueError(
                f"the prompt {shown} has {len(tokens)} tokens and --max-new-tokens is {new_tokens}; "
                f"together they may not exceed the model's {self.positions} positions"
            )
        return tokens

    def decode(self, prompt: list[int], new: list[int]) -> str:
        """The text that `new` adds. Decoded alone, some tokenizers would drop its leading space."""
        new = [token for token in new if token not in self.end_tokens]
        before, whole, alone = self.tokenizer.batch_decode(
            [prompt, prompt + new, new], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return whole[len(before) :] if whole.startswith(before) else alone
