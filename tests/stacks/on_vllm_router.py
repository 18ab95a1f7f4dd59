"""Our router kernel in the real vLLM's MoE layer. See test_stacks.py."""

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm_layers import DEVICE, TOP_K, E, build, checkpoint, inputs, load, named, oracle, run
from vllm_layers import config as config

from helpers import ACTIVATION_ERROR, error


@pytest.mark.parametrize(("scoring", "renormalize"), [("softmax", True), ("softmax", False), ("sigmoid", True)])
def test_the_layer_routes_by_its_own_rule_without_vllms_gpu_kernel(config, scoring, renormalize):
    router, weights, (x, logits), seen = FusedTopKRouter(TOP_K, E, scoring, renormalize), checkpoint(), inputs(9), []
    layer = load(build(router=router), named(weights))
    router.set_capture_fn(seen.append)
    gates, ids = (logits.softmax(1) if scoring == "softmax" else logits.sigmoid()).topk(TOP_K)
    gates /= gates.sum(1, keepdim=True) if renormalize else 1
    assert error(run(layer, config, x, logits), oracle(x, ids, gates, weights)) < ACTIVATION_ERROR
    assert seen[0].tolist() == ids.tolist()


def test_rows_that_pad_a_graph_get_no_experts(config):
    router, (x, logits) = FusedTopKRouter(TOP_K, E), inputs(4)
    load(build(router=router), named(checkpoint()))
    with set_forward_context(None, config, is_padding=torch.tensor([False, False, False, True], device=DEVICE)):
        ids = router.select_experts(x.to(DEVICE), logits.to(DEVICE), torch.int64)[1]
    assert ids.dtype == torch.int64 and ids.tolist() == [*logits[:3].topk(TOP_K).indices.tolist(), [-1] * TOP_K]


def test_a_models_own_router_is_left_alone(config):
    class Reversed(FusedTopKRouter):
        def _compute_routing(self, hidden_states, router_logits, indices_type, **options):
            return torch.ones(len(router_logits), TOP_K), (-router_logits).topk(TOP_K).indices

    router, (x, logits) = Reversed(TOP_K, E), inputs(4)
    load(build(router=router), named(checkpoint()))
    assert torch.equal(router.select_experts(x, logits)[1], (-logits).topk(TOP_K).indices)
