import pytest
import torch

from helpers import error, numbers, same_bits, strided
from moe_kernels import dequantize, dequantize_weights, quantize, quantize_weights

SHAPES = [(1, 1), (0, 128), (5, 128), (3, 100), (130, 576), (2, 129, 257), (0, 4, 8)]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
KINDS = [(quantize, dequantize, 1), (quantize_weights, dequantize_weights, 128)]


@pytest.mark.parametrize("encode, decode, block_rows", KINDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_round_trip_is_close_and_has_the_reference_bits(device, shape, encode, decode, block_rows):
    for dtype in DTYPES:
        x = (torch.randn(shape) * torch.rand(*shape[:-1], 1) * 10).to(dtype)
        want = encode(x)
        for source in (x.to(device), strided(x.to(device))):
            values, scales = encode(source)
            assert same_bits(values, want[0]) and same_bits(scales, want[1])
        assert error(numbers((values, scales), block_rows), x) < 0.04
        assert torch.equal(decode((values, scales)), numbers((values, scales), block_rows))


@pytest.mark.parametrize("encode, decode, block_rows", KINDS)
def test_each_block_has_its_own_scale(device, encode, decode, block_rows):
    amaxes = torch.tensor([[1e-20, 3.0], [0.0, 1e30]], device=device)
    x = amaxes.repeat_interleave(128, 1).repeat_interleave(block_rows, 0)
    torch.testing.assert_close(decode(encode(x)), x, rtol=1e-6, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_value_stays_visible_and_in_its_block(device, bad):
    x = torch.randn(2, 256, device=device)
    x[0, 3] = bad
    back = dequantize(quantize(x))
    assert not back[0, 3].isfinite()
    assert back[0, 128:].isfinite().all() and back[1].isfinite().all()


def test_errors_name_the_argument():
    with pytest.raises(TypeError, match=r"x has dtype torch.int64; it must be torch.bfloat16"):
        quantize(torch.zeros(2, 2, dtype=torch.int64))
    with pytest.raises(ValueError, match=r"weights has shape \[4\]; it must be \[N, K\] or \[E, N, K\]"):
        quantize_weights(torch.zeros(4))
    with pytest.raises(ValueError, match="meta device"):
        quantize(torch.zeros(2, 2, device="meta"))
