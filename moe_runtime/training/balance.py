"""`--load-balancing`: DeepSeek's update of the routers' biases if they have any, and otherwise the auxiliary loss."""

from typing import Any

import torch
from torch import Tensor

from moe_runtime.models.model_experts import is_experts_module
from moe_runtime.models.parallelize import blocks_of
from moe_runtime.training.settings import Settings

BIAS_STEP = 1e-3  # DeepSeek-V3's
_BIAS_NAMES = "e_score_correction_bias", "expert_bias"


def _all_biases(model: Any) -> dict[str, tuple[Tensor, Any]]:
    modules, paths = list(filter(is_experts_module, model.modules())), {m: n for n, m in model.named_modules()}
    return {
        f"{paths[block]}.{name}": (tensor, module)
        for module, block in zip(modules, blocks_of(model, modules), strict=True)
        for name, tensor in (*block.named_buffers(), *block.named_parameters())
        if name.rpartition(".")[2] in _BIAS_NAMES
    }


def routing_biases(model: Any, settings: Settings) -> dict[str, tuple[Tensor, Any]]:
    """Those that the run updates, by name, each with the experts module that it chooses from."""
    biases = _all_biases(model) if settings.load_balancing else {}
    return {name: found for name, found in biases.items() if settings.trains(name)}


def loss_weight(model: Any) -> float:
    """That of the auxiliary loss, or 0 for a model that balances with biases. Raises if it has neither."""
    if _all_biases(model):
        return 0.0
    if not (weight := getattr(model.config.get_text_config(), "router_aux_loss_coef", None)):
        raise ValueError(
            "--load-balancing is on, but the model's routers have no bias to update, and its config.json has no "
            "router_aux_loss_coef above 0; set that, or leave the option out"
        )
    return weight


@torch.no_grad()
def update_bias(bias: Tensor, load: Tensor) -> None:
    """`load` is each expert's number of tokens in the whole batch."""
    bias += (BIAS_STEP * (load.sum() - load * len(load)).sign()).to(bias).view(bias.shape)


def router_sums(router_logits: Any, padding: Tensor, top_k: int) -> Tensor:
    """[2, E], over all layers and tokens: how often each expert is among the best, and its probabilities."""
    if not router_logits:
        raise ValueError("--load-balancing is on, but transformers gives no router logits for this model")
    probabilities = torch.stack([logits.reshape(padding.numel(), -1) for logits in router_logits]).float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1)
    return torch.stack([chosen, probabilities]).masked_fill(padding.view(-1, 1), 0).sum((1, 2))


def auxiliary_loss(own: Tensor, whole: Tensor, top_k: int) -> Tensor:
    """A micro-batch's part of transformers' loss for the whole batch, from the `router_sums` of both."""
    rows = whole[0].sum() / top_k
    return own.shape[1] * (whole[0] / rows * own[1] / rows).sum()
