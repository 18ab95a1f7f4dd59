"""`copy.deepcopy` of a layer with a group gives a layer of its own on the same group."""

import copy
from itertools import product

import torch
from torch.distributed.device_mesh import DeviceMesh

from gradients import all_same, gradients
from helpers import float_weights, same_bits, tokens
from moe_runtime import Experts, parallelize
from ranks import run_ranks

E, H, WIDTH, K = 4, 128, 128, 2


def _layers(group, device):
    x, ids, weights = [tokens(9, H, E, K, device) for _ in range(group.size())][group.rank()]
    batch, mesh = (x, ids, weights, x.flip(1)), DeviceMesh.from_group(group, device.type)
    for dispatcher, trainable, ranks in product(("peer", "collective"), (False, True), (group, mesh)):
        options = {"top_k": K, "max_tokens": 16, "dispatcher": dispatcher, "trainable": trainable}
        layer = Experts.from_weights(*float_weights(E, H, WIDTH, device), ranks, **options)
        early, want = copy.deepcopy(layer), layer(*batch[:3])
        twins = [early, copy.deepcopy(layer), copy.deepcopy(early)]
        if group.rank() == 0:  # a copy takes no collective
            copy.deepcopy(layer)
        assert ranks is mesh or all_same(gradients(twins[1], *batch), gradients(layer, *batch))
        layer.load_weights(*float_weights(E, H, WIDTH, device))
        assert not same_bits(layer(*batch[:3]), want) and not early.expert_load().any()
        assert all(twin.group is group and same_bits(twin(*batch[:3]), want) for twin in twins)
        if trainable and ranks is mesh:
            early(*batch[:3]).sum().backward()
            assert early.down.grad.device_mesh == mesh and early.down.grad.full_tensor().any()
            assert layer.down.grad is None


def test_a_copy_of_a_layer(device):
    run_ranks(_layers, 2, device)


def _models(group, device):
    from tiny_models import tiny_model

    words = torch.arange(9, device=device)[None] + group.rank()
    for trainable in (False, True):
        model = parallelize(tiny_model("qwen3_moe").to(device), group, trainable=trainable, max_tokens=16)
        want, twin = model(words).logits, copy.deepcopy(model)
        for tensor in model.state_dict().values():
            tensor.view(torch.uint8).zero_()
        assert same_bits(twin(words).logits, want) and not model(words).logits.any()
        layers = [module for module in twin.modules() if isinstance(module, Experts)]
        assert layers[0].workspace is layers[1].workspace and all(layer.group is group for layer in layers)


def test_a_copy_of_a_parallelized_model():
    run_ranks(_models, 2, torch.device("cpu"))
