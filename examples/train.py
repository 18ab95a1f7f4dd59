"""Fine-tuning without Ray: torchrun --nproc-per-node 2 examples/train.py MODEL TEXT_FILE OUTPUT STEPS

Run again with more steps, on any number of ranks, it goes on from its last checkpoint. It ends by writing
OUTPUT/model, which plain transformers loads.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import moe_runtime

BATCH, LENGTH, LEARNING_RATE, SAVE_EVERY = 12, 64, 1e-4, 100


def train(name: str, text: Path, output: Path, steps: int, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text.read_text(encoding="utf-8-sig"), return_tensors="pt").input_ids[0]
    if len(tokens) < LENGTH or BATCH % ranks:
        sys.exit(f"the text must have {LENGTH} tokens or more, and the number of ranks must divide {BATCH}")
    windows = tokens.unfold(0, LENGTH, 1)

    # On a mesh the experts' weights are DTensors, which a checkpoint can split anew.
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    moe_runtime.parallelize(model, init_device_mesh(device.type, (ranks,)), trainable=True, device=device).to(device)
    wrapped = moe_runtime.data_parallel(model)
    groups = [{"params": [p for p in model.parameters() if isinstance(p, DTensor) == kind]} for kind in (True, False)]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=0.0)

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # A checkpoint's .metadata is written last, so an interrupted save is passed over.
    done = max((int(path.parent.name) for path in output.glob("checkpoints/*/.metadata")), default=0)
    if done:
        dcp.load(saved := state(), checkpoint_id=output / f"checkpoints/{done}")
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    for step in range(done + 1, steps + 1):
        torch.manual_seed(step)  # the same batch on every rank, of which each takes a part
        rows = windows[torch.randint(len(windows), (BATCH,))[rank::ranks]].to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = wrapped(rows, labels=rows, use_cache=False).loss
        loss.backward()
        moe_runtime.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / ranks)
        if rank == 0:
            print(f"step {step}: loss {mean:.4f}")
        if step % SAVE_EVERY == 0 or step == steps:
            dcp.save(state(), checkpoint_id=output / f"checkpoints/{step}")

    moe_runtime.save_model(model, output / "model")
    if rank == 0:
        tokenizer.save_pretrained(output / "model")


def main() -> None:
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]), device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
