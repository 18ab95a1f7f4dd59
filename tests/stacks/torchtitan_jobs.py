"""Jobs for `torchtitan.train` that download nothing. docs/torchtitan.md has the commands.

The text is the source of Python's standard library. LAYERS, TOKENS and STEPS in the environment change a job's size,
and GRAPHS=0 turns CUDA graphs off.
"""

import atexit
import json
import os
import re
import shutil
import tempfile
import zlib
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.dataset import SingleDatasetConfig
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models import deepseek_v3, qwen3
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.tools import utils
from torchtitan.trainer import Trainer


class HashedWords(BaseTokenizer):
    """Gives words and signs ids that are about as uneven as a real tokenizer's, and needs no file."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        size: int

    def __init__(self, config: Config, *, tokenizer_path: str) -> None:
        super().__init__()
        self._size, self.eos_id = config.size, 0

    def encode(self, text: str, **_: Any) -> list[int]:
        words = re.findall(r" ?\w+| ?\S|\s+", text)
        return [1 + zlib.crc32(word.encode()) % (self._size - 1) for word in words] + [self.eos_id]

    def decode(self, ids: list[int], **_: Any) -> str:
        return " ".join(map(str, ids))

    def get_vocab_size(self) -> int:
        return self._size


def _size(name: str, default: int) -> int:
    return int(os.environ.get(name, default))


def _assets() -> Path:
    """A folder with `text.jsonl`. Each rank writes the same into one of its own."""
    atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp()))
    texts = [path.read_text("utf-8") for path in sorted(Path(os.__file__).parent.glob("*.py"))]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder


def _job(model: Any, parallelism: ParallelismConfig, tokens: int, steps: int) -> Any:
    if find_spec("flash_attn_interface") is None:  # on Hopper, torchtitan insists on FlashAttention 3
        utils.get_cuda_flash_attention_impl = lambda: None
    folder = _assets()
    has_graphs = _size("GRAPHS", 1) and parallelism.expert_parallel_degree == 1  # its all-to-all makes the host wait
    text = SingleDatasetConfig(
        source=IndexedJsonlSource.Config(patterns=(str(folder / "text.jsonl"),)), processor=TextProcessor.Config()
    )
    return Trainer.Config(
        model=model,
        hf_assets_path=str(folder),
        tokenizer=HashedWords.Config(size=model.vocab_size),
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=text),
            max_num_documents=max(tokens // 256, 16) if has_graphs else None,
        ),
        loss=ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-4)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=max(steps // 4, 1)),
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=tokens,
            max_context_length=model.max_context_length,
            steps=steps,
            disable_cuda_graphs=not has_graphs,
        ),
        parallelism=parallelism,
        metrics=MetricsProcessor.Config(log_freq=max(steps // 8, 1)),
        debug=DebugConfig(seed=0),
    )


def debug_model() -> Any:
    """DeepSeek-V3's debug model, with its experts spread over all ranks."""
    parallelism = ParallelismConfig(expert_parallel_degree=_size("WORLD_SIZE", 1))
    model = deepseek_v3.build_model_config("debugmodel", seq_len=128, parallelism=parallelism)
    return _job(model, parallelism, _size("TOKENS", 128), _size("STEPS", 8))


def qwen3_layers() -> Any:
    """For one GPU of 80 GB: 5 of Qwen3-30B-A3B's 48 layers, and as large a part of its vocabulary."""
    parallelism = ParallelismConfig()
    model = qwen3.build_model_config("30B-A3B", seq_len=4096, parallelism=parallelism)
    model.layers = model.layers[: _size("LAYERS", 5)]
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = 16384
    return _job(model, parallelism, _size("TOKENS", 32768), _size("STEPS", 40))
