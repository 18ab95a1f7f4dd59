"""Fills a GEMM's weights from floats: beside the GEMM by cuda/sm90/gemm/feeder.cu, or else before it."""

import torch
from torch import Tensor

from moe_kernels import tiles
from moe_kernels.formats import BLOCK, FEED_WORDS, has_aligned_rows
from moe_kernels.jit.launch import SHARED_BYTES, loaded
from moe_kernels.jit.params.sm90 import Feed, FeederParams
from moe_kernels.native.gradients import transpose_blocks
from moe_kernels.native.rows import quantize_blocks
from moe_kernels.records import WeightSource

NO_FEED = Feed(finished=None, ctas=0)
_THREADS = 544


class Filling:
    """For a GEMM with these counts. It takes `feed`, and leaves `taken_sms` SMs free."""

    def __init__(self, source: WeightSource, counts: Tensor, sms: int, may_feed: bool) -> None:
        values, (experts, height, width) = source.values, source.values.shape
        readable = values.dtype == torch.bfloat16 and not (height % BLOCK or width % BLOCK) and has_aligned_rows(values)
        fits = may_feed and readable and sms <= FEED_WORDS
        sizes = source.rows / experts, experts, height * width
        self._plan = tiles.plan_feeders(*sizes, source.transposed, sms) if fits else None
        self._source, self._counts, self._sms = source, counts, sms
        self.taken_sms = self._plan.ctas if self._plan else 0
        self.feed = Feed(finished=source.progress, ctas=sms) if self._plan else NO_FEED

    def launch(self) -> None:
        """The GEMM has to be the next launch."""
        values, out, transposed, _, rows = self._source
        if self._plan is None:
            return transpose_blocks(values, out) if transposed else quantize_blocks(values, out)
        device, (experts, height, width) = loaded(values.get_device()), values.shape
        params = FeederParams(
            map=device.tensor_map(values, BLOCK),
            out=out[0],
            out_scales=out[1],
            feed=self.feed,
            counts=self._counts,
            experts=experts,
            rows=rows,
            staying=self._plan.ctas,
            left=self._plan.experts,
            down=height // BLOCK,
            across=width // BLOCK,
        )
        kernel = "feed_transposed" if transposed else "feed_plain"
        return device.launch("feeder", kernel, params, self._sms, _THREADS, SHARED_BYTES)
