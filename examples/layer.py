"""One layer over several ranks, without Ray: torchrun --nproc-per-node 2 examples/layer.py

With a GPU for each rank it also replays a decode step from a CUDA graph.
"""

import os

import torch
import torch.distributed as dist

from moe_runtime import Experts

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 16, 512, 256, 4


def batch(tokens: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    scores, ids = torch.randn(tokens, EXPERTS, device=device).topk(TOP_K)
    return torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, device=device), ids, scores.softmax(1)


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    experts = Experts(EXPERTS, HIDDEN, INTERMEDIATE, dist.group.WORLD, top_k=TOP_K, max_tokens=1024, device=device)
    for expert in experts.local_experts:  # no rank ever holds all the weights
        gate_up, down = torch.randn(2 * INTERMEDIATE, HIDDEN), torch.randn(HIDDEN, INTERMEDIATE)
        experts.load_expert(expert, gate_up / HIDDEN**0.5, down / INTERMEDIATE**0.5)
    experts.warmup()

    prefill = experts(*batch(100 * (1 + dist.get_rank()), device))
    step = batch(8, device)
    if on_gpus:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            decode = experts(*step, layout="masked")
        graph.replay()
        experts.check()
        del graph  # NCCL cannot close while a graph holds its kernels
    else:
        decode = experts(*step, layout="masked")
    print(f"rank {dist.get_rank()} on {device}: prefill {list(prefill.shape)}, decode {list(decode.shape)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
