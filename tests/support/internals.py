"""The few facts about a layer's insides that tests need. Other tests do not read its private members."""

from moe_kernels import launch_cache
from moe_kernels.peer_layout import DISPATCH, HEADER_BYTES


def own_rows(layer):
    return layer._sharding.own_rows()


def fp8_weights_of(layer):
    """The `MlpWeights` of a serving layer."""
    return layer._weights.for_call()


def weight_addresses(layer):
    return [buffer.data_ptr() for buffer in layer.buffers()]


def communicator_of(layer):
    return layer._sharding.ep_group.communicator


def dispatch_memory_of(layer):
    """The bytes of this rank's symmetric buffer in which the next dispatch over `peer` arrives."""
    dispatcher, communicator = layer._runner.pipeline()._dispatcher, communicator_of(layer)
    buffer = dispatcher._pool.idle_buffer(communicator, dispatcher._sizes)
    return buffer._memory[communicator.rank][HEADER_BYTES:][: buffer._capacity[DISPATCH]]


def idle_arenas(workspace, device):
    return workspace._idle[device]


def leased(workspace, device):
    return workspace._lease(device)


def pretend_captured(layer):
    """What a CUDA graph's capture leaves in the workspace, for tests on the CPU."""
    layer.warmup()
    layer.workspace._captured.add(object())


def recorded_kernels():
    """For each call in the launch cache, the names of its kernels."""
    return [tuple(launch[1] for launch in recording.launches) for recording in launch_cache.recordings()]
