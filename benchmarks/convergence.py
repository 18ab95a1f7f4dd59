"""Trains one small MoE language model with FP8 and with BF16 experts: python benchmarks/convergence.py TEXT_FILE.

The runs of a seed share their first weights, their batches and everything but the experts' arithmetic. Each is a
process, and writes its own JSON. Without TEXT_FILE, the runs in --output are compared and plotted again.
"""

import argparse
import hashlib
import json
import lzma
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, rms_norm, scaled_dot_product_attention, silu

import moe_runtime

PRECISIONS = "bf16", "fp8"
HEAD, VOCABULARY, STD, BALANCE = 64, 256, 0.02, 0.01


@dataclass(frozen=True)
class Settings:
    layers: int = 4
    hidden: int = 512
    intermediate: int = 512
    experts: int = 16
    top_k: int = 4
    length: int = 256
    batch: int = 32
    steps: int = 1500
    learning_rate: float = 1e-3


TINY = Settings(1, 128, 128, 4, 2, 16, 8, 20, 5e-3)


class BF16Experts(nn.Module):
    """FP32 masters, which `torch._grouped_mm` gets in BF16."""

    def __init__(self, gate_up: Tensor, down: Tensor) -> None:
        super().__init__()
        self.gate_up, self.down = nn.Parameter(gate_up), nn.Parameter(down)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ordered, order = ids.flatten().sort(stable=True)
        ends = torch.searchsorted(ordered, torch.arange(len(self.down), device=x.device), right=True, out_int32=True)
        # Permutations only, so that no gradient is summed by BF16 atomics.
        rows = x[:, None].expand(*ids.shape, -1).flatten(0, 1).index_select(0, order)
        gate, up = torch._grouped_mm(rows, self.gate_up.bfloat16().mT, ends).chunk(2, 1)
        y = torch._grouped_mm(silu(gate) * up, self.down.bfloat16().mT, ends).index_select(0, order.argsort())
        return (y.view(*ids.shape, -1) * weights[..., None]).sum(1).bfloat16()


class Block(nn.Module):
    def __init__(self, sizes: Settings, precision: str, device: torch.device) -> None:
        super().__init__()
        hidden, out_std = sizes.hidden, STD / math.sqrt(2 * sizes.layers)
        self.top_k, randn = sizes.top_k, partial(torch.randn, device=device)
        self.qkv = nn.Parameter(STD * randn(hidden, 3 * hidden))
        self.out = nn.Parameter(out_std * randn(hidden, hidden))
        self.router = nn.Parameter(STD * randn(hidden, sizes.experts))
        gate_up = STD * randn(sizes.experts, 2 * sizes.intermediate, hidden)
        down = out_std * randn(sizes.experts, hidden, sizes.intermediate)
        options = {"trainable": True, "top_k": sizes.top_k, "max_tokens": sizes.batch * sizes.length}
        build = partial(moe_runtime.Experts.from_weights, **options) if precision == "fp8" else BF16Experts
        self.experts = build(gate_up, down)

    def forward(self, x: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor]:
        """The new residual stream, and Switch Transformer's balance loss."""
        qk, v = (rms_norm(x, x.shape[-1:]) @ self.qkv).unflatten(-1, (3, -1, HEAD)).split([2, 1], 2)
        pairs = torch.view_as_complex(rms_norm(qk.float(), (HEAD,)).unflatten(-1, (-1, 2)))
        q, k = torch.view_as_real(pairs * rotations).flatten(-2).to(v.dtype).unbind(2)
        mixed = scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v.squeeze(2))), is_causal=True)
        x = x + mixed.transpose(1, 2).flatten(2) @ self.out

        tokens = rms_norm(x, x.shape[-1:]).flatten(0, 1)
        with torch.autocast(x.device.type, enabled=False):
            logits = tokens @ self.router
        best, ids = logits.topk(self.top_k)
        shares = torch.zeros_like(logits).scatter_(1, ids, 1 / self.top_k).mean(0)
        balance = len(shares) * (shares * logits.softmax(1).mean(0)).sum()
        return x + self.experts(tokens.bfloat16(), ids, best.softmax(1)).view_as(x), balance


class Model(nn.Module):
    """A causal transformer on bytes, with rotary positions and normalised queries and keys."""

    def __init__(self, sizes: Settings, precision: str, device: torch.device) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, sizes.hidden, device=device)
        self.head = nn.Parameter(STD * torch.randn(sizes.hidden, VOCABULARY, device=device))
        nn.init.normal_(self.embedding.weight, std=5 * STD)
        self.blocks = nn.ModuleList(Block(sizes, precision, device) for _ in range(sizes.layers))
        angles = torch.arange(sizes.length)[:, None, None, None] * 10000 ** (-torch.arange(0, HEAD, 2) / HEAD)
        self.rotations = torch.complex(angles.cos(), angles.sin()).to(device)

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of predicting each byte but the first, in nats, and the layers' mean balance loss."""
        with torch.autocast(windows.device.type, torch.bfloat16):
            x, balances = self.embedding(windows[:, :-1]), []
            for block in self.blocks:
                x, balance = block(x, self.rotations)
                balances.append(balance)
            logits = rms_norm(x, x.shape[-1:]) @ self.head
        return cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten()), torch.stack(balances).mean()


def split(text: bytes, sizes: Settings, device: torch.device) -> tuple[Tensor, Tensor]:
    """The training bytes, and the held-out windows: every tenth passage, each of a batch's size."""
    passage = sizes.batch * (sizes.length + 1)
    data = torch.frombuffer(bytearray(text[: len(text) // passage * passage]), dtype=torch.uint8).view(-1, passage)
    is_held = torch.arange(len(data)) % 10 == 9
    return data[~is_held].flatten().to(device).long(), data[is_held].view(-1, sizes.length + 1).to(device).long()


@torch.no_grad()
def held_out_loss(model: Model, windows: Tensor, batch: int) -> float:
    return float(torch.stack([model(part)[0] * len(part) for part in windows.split(batch)]).sum() / len(windows))


def train(text: bytes, sizes: Settings, precision: str, seed: int, output: Path) -> None:
    started, device = time.perf_counter(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(1)  # the runs share the cores
    data, held_out = split(text, sizes, device)
    sample = held_out[:: max(1, len(held_out) // (8 * sizes.batch))][: 8 * sizes.batch]
    draw = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(data) - sizes.length, (sizes.steps, sizes.batch, 1), generator=draw).to(device)
    window = torch.arange(sizes.length + 1, device=device)
    torch.manual_seed(seed)
    model = Model(sizes, precision, device)
    first_weights = sum(float(weight.detach().double().abs().sum()) for weight in model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    losses, curve, period = torch.empty(sizes.steps, device=device), [], max(1, sizes.steps // 15)
    for step in range(sizes.steps):
        decay = 0.01 + 0.99 * (1 + math.cos(math.pi * step / sizes.steps)) / 2
        optimizer.param_groups[0]["lr"] = sizes.learning_rate * min((step + 1) / period, 1) * decay
        loss, balance = model(data[starts[step] + window])
        (loss + BALANCE * balance).backward()
        moe_runtime.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.detach()
        if (step + 1) % period == 0 or step + 1 == sizes.steps:
            curve.append((step + 1, held_out_loss(model, sample, sizes.batch)))
            seconds = time.perf_counter() - started
            print(f"{precision}, seed {seed}, step {step + 1}: {curve[-1][1]:.4f} ({seconds:.0f} s)", flush=True)
            if not math.isfinite(curve[-1][1]):
                raise RuntimeError(f"the {precision} run of seed {seed} has diverged")
    run = {
        "precision": precision,
        "seed": seed,
        "settings": asdict(sizes),
        "text_sha256": hashlib.sha256(text).hexdigest(),
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU",
        "torch": torch.__version__,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "expert_parameters": sum(weight.numel() for block in model.blocks for weight in block.experts.parameters()),
        "first_weights_l1": first_weights,
        "held_out_bytes": len(held_out) * sizes.length,
        "final_loss": held_out_loss(model, held_out, sizes.batch),
        "final_balance": float(balance.detach()),
        "seconds": time.perf_counter() - started,
        "held_out_curve": curve,
        "training_losses": [round(loss, 5) for loss in losses.tolist()],
    }
    (output / f"{precision}-{seed}.json").write_text(json.dumps(run) + "\n")


def read_pairs(output: Path) -> list[list[dict[str, Any]]]:
    """Each seed's BF16 and FP8 run."""
    pairs = []
    for first in sorted(output.glob("bf16-*.json")):
        if (second := first.with_name(first.name.replace("bf16", "fp8"))).exists():
            pairs.append([json.loads(path.read_text()) for path in (first, second)])
    if len({repr((run["settings"], run["text_sha256"])) for pair in pairs for run in pair}) > 1:
        raise SystemExit(f"the runs in {output} differ in settings or text; give each comparison its own --output")
    return pairs


def plot(pairs: list[list[dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for index, pair in enumerate(pairs):
        seed, steps = pair[0]["seed"], [step for step, _ in pair[0]["held_out_curve"]]
        bf16, fp8 = ([loss for _, loss in run["held_out_curve"]] for run in pair)
        if index == 0:
            losses.plot(steps, bf16, "o-", color="#e69f00", linewidth=3, label=f"BF16 experts, seed {seed}")
            losses.plot(steps, fp8, ".--", color="#0b63ce", label=f"FP8 experts, seed {seed}")
        gaps.plot(steps, [100 * (a / b - 1) for a, b in zip(fp8, bf16, strict=True)], ".-", label=f"seed {seed}")
    gaps.axhspan(-1, 1, color="0.93", label="within 1%")
    gaps.axhline(0, color="black", linewidth=0.5)
    for axes, label in (losses, "Held-out loss, nats a byte"), (gaps, "FP8 over BF16, %"):
        axes.set(xlabel="Step", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    run = pairs[0][0]
    figure.suptitle(f"A language model of {run['parameters'] / 1e6:.3g}M parameters on {run['device']}")
    figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", metavar="TEXT_FILE", help="plain, or packed as .xz")
    parser.add_argument("--output", type=Path, default=Path("bench-results/convergence"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--precisions", choices=PRECISIONS, nargs="+", default=PRECISIONS)
    parser.add_argument("--steps", type=int, help=f"by default {Settings.steps}")
    parser.add_argument("--tiny", action="store_true", help="a model that a CPU trains in seconds")
    options = parser.parse_args()
    if options.text:
        sizes = TINY if options.tiny else Settings()
        sizes = sizes if options.steps is None else replace(sizes, steps=options.steps)
        if sizes.steps < 1:
            parser.error(f"--steps is {sizes.steps}; it must be at least 1")
        text = options.text.read_bytes()
        text = lzma.decompress(text) if options.text.suffix == ".xz" else text
        if len(text) < (least := 10 * sizes.batch * (sizes.length + 1)):
            parser.error(f"{options.text} has {len(text)} bytes; it must have at least {least}")
        options.output.mkdir(parents=True, exist_ok=True)
        runs = sorted({(precision, seed) for seed in options.seeds for precision in options.precisions})
        # This process has not touched the GPU, so its forks can, and they need not import torch again.
        with ProcessPoolExecutor(len(runs), multiprocessing.get_context("fork")) as pool:
            for future in [pool.submit(train, text, sizes, *run, options.output) for run in runs]:
                future.result()
    pairs = read_pairs(options.output)
    for bf16, fp8 in pairs:
        a, b = bf16["final_loss"], fp8["final_loss"]
        print(
            f"Seed {fp8['seed']}, {fp8['held_out_bytes']} held-out bytes: BF16 {a:.4f}, FP8 {b:.4f}, {b / a - 1:+.2%}"
        )
    if pairs:
        plot(pairs, options.output / "convergence.png")
    elif not options.text:
        parser.error(f"{options.output} holds no seed's two runs; give TEXT_FILE to train them")


if __name__ == "__main__":
    main()
