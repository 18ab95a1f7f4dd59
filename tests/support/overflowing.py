"""A tiny model whose weights are all finite, and whose logits are NaN from the token `~` on."""

import torch

from tiny_models import save_checkpoint, tiny_model

TILDE = 93


@torch.no_grad()
def overflowing_model():
    model = tiny_model("qwen3_moe")
    embeddings = model.model.embed_tokens.weight
    embeddings[:, 0] = 0
    embeddings[TILDE, 0] = 1
    model.model.layers[0].input_layernorm.weight[0] = 3e38
    return model


def save_overflowing(folder):
    save_checkpoint(folder)
    overflowing_model().save_pretrained(folder)
    return str(folder)
