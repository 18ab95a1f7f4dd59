"""Each 4-bit reader, against matrices that its format's own library packed and unpacked."""

import pytest
import torch
from safetensors.torch import save_file

from library_samples import read_samples
from moe_runtime.loading.catalog import Catalog
from moe_runtime.loading.quantization import quantization_of
from moe_runtime.loading.shards import Shards

SAMPLES = read_samples()


def catalog_of(folder, config, tensors):
    save_file(tensors, folder / "model.safetensors")
    catalog = Catalog(Shards(folder, None), quantization_of(config))
    return catalog, "m.weight" if "m.weight" in set(catalog) else "m.down_proj"


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_reader_gives_the_librarys_values(sample, device, tmp_path):
    config, tensors, want = SAMPLES[sample]
    catalog, name = catalog_of(tmp_path, config, tensors)
    assert catalog.shape(name) == want.shape
    # This library rounds the quotient of its two scales to BF16 before it multiplies. The others round only the result.
    tolerance = 2**-7 if sample == "compressed_nvfp4" else 0
    torch.testing.assert_close(got := catalog.floats(name, want.dtype), want, rtol=tolerance, atol=0)
    packed, last = catalog.packed(name), len(want) - 1 if want.dim() == 3 else None
    there = packed.read(catalog.shards, last, device).dequantize().to("cpu", want.dtype)
    assert torch.equal(there.T if packed.transposed else there, got if last is None else got[last])


@pytest.mark.parametrize(
    "sample, mistake",
    [
        ("gptqmodel_v1_zeros", {"checkpoint_format": "gptq_v2"}),
        ("gptqmodel_v2_zeros", {"checkpoint_format": "gptq"}),
        ("gptqmodel_v1_zeros", {"meta": None}),
        ("auto_gptq_zeros", {"meta": {"quantizer": ["gptqmodel:1.0"]}}),
    ],
)
def test_the_samples_tell_gptqs_zero_offsets_apart(sample, mistake, tmp_path):
    config, tensors, want = SAMPLES[sample]
    catalog, name = catalog_of(tmp_path, config | mistake, tensors)
    assert not torch.equal(catalog.floats(name, want.dtype), want)
