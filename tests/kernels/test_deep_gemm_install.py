"""`install()` and what is forwarded. Each test has a process of its own."""

import importlib.util
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import sys, pytest, torch
from moe_kernels import deep_gemm as ours
fp4 = torch.zeros(4, 64, dtype=torch.int8), torch.ones(4, 1)
"""

# A package with the real one's structure, since that needs a GPU to import.
OTHER = {
    "__init__.py": """
        from . import _C, utils
        from .mega import fused
        set_num_sms = _C.limits.append
        bf16_gemm_nt = fp8_gemm_nt = lambda *args: "theirs"
        fp8_fp4_gemm_nt = lambda *args, **options: args
        fp8_fp4_paged_mqa_logits = lambda *args, **options: (args[5], len(args), options)
        get_paged_mqa_logits_metadata = lambda *args: args[1:]
    """,
    "_C.py": "limits = []",
    "mega.py": "from . import _C\nfused = lambda: _C.limits",
    "testing.py": "from . import _C\nbench = lambda: _C.limits",
    "utils/__init__.py": "from . import layout\nfrom .math import align",
    "utils/math.py": "align = 'align'",
    "utils/layout.py": "packed = 'packed'",
}

needs_the_real_one = pytest.mark.skipif(not importlib.util.find_spec("deep_gemm"), reason="DeepGEMM is not installed")


def run(code, *paths):
    script = PRELUDE + f"sys.path[:0] = {[str(path) for path in paths]}\n" + textwrap.dedent(code)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(importlib.util.find_spec("deep_gemm") is not None, reason="a real DeepGEMM is installed")
def test_without_a_real_one():
    run("""
        ours.install(), ours.install()
        import deep_gemm, importlib.util
        from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
        assert deep_gemm is ours and get_mn_major_tma_aligned_tensor is ours.get_mn_major_tma_aligned_tensor
        assert importlib.util.find_spec("deep_gemm") and getattr(deep_gemm, "bf16_gemm_nt", None) is None
        with pytest.raises(AttributeError, match="lacks bf16_gemm_nt, and no real DeepGEMM"):
            deep_gemm.bf16_gemm_nt
        with pytest.raises(NotImplementedError, match="got FP4 values"):
            deep_gemm.fp8_fp4_gemm_nt(fp4, fp4, torch.zeros(4, 4))
        assert not torch.cuda.is_initialized()
    """)


@pytest.mark.parametrize("before", ["pass", "import deep_gemm", "ours.bf16_gemm_nt"])
def test_what_we_lack_goes_to_the_other_package(tmp_path, before):
    for name, text in OTHER.items():
        path = tmp_path / "deep_gemm" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text))
    code = f"""
        {before}
        ours.install()
        import deep_gemm
        deep_gemm.set_num_sms(10)
        from deep_gemm.testing import bench
        from deep_gemm.utils import align
        from deep_gemm.utils.layout import packed
        import deep_gemm.utils.math
        assert deep_gemm is ours and deep_gemm.fp8_gemm_nt.__module__.startswith("moe_kernels")
        assert deep_gemm.bf16_gemm_nt() == "theirs" and (align, packed) == ("align", "packed")
        assert bench() == deep_gemm.fused() == [10]
        assert deep_gemm.fp8_gemm_nt(fp4, fp4, torch.zeros(4, 4))[0] is fp4
        fp8 = torch.zeros(4, 128).to(torch.float8_e4m3fn), torch.ones(4, 1)
        for newer in dict(alpha=2.0), dict(epilogue=object()), dict(unheard_of=1):
            assert deep_gemm.fp8_gemm_nt(fp8, fp8, torch.zeros(4, 4), **newer)[0] is fp8
        paged = fp4, torch.zeros(1, 64), None, None, None, torch.zeros(9, 2), 64
        assert deep_gemm.fp8_fp4_paged_mqa_logits(*paged, indices=3) == ((64, 8, 3), 7, dict(indices=3))
        in_fp8, indices = (fp8[0], *paged[1:]), torch.tensor([3])
        assert deep_gemm.fp8_fp4_paged_mqa_logits(*in_fp8, indices) == ((64, 8, indices), 8, dict())
        assert not hasattr(deep_gemm, "unheard_of")
    """
    run(code, tmp_path)


@pytest.mark.gpu
@needs_the_real_one
def test_beside_the_real_deep_gemm():
    code = """
        from helpers import error, random_fp8
        ours.install()
        import deep_gemm
        from deep_gemm.testing import calc_diff
        from deep_gemm.utils import per_token_cast_to_fp8
        x, d = torch.randn(128, 256, device="cuda").bfloat16(), torch.empty(128, 128, device="cuda").bfloat16()
        deep_gemm.bf16_gemm_nt(x, x, d)
        assert calc_diff(d, x @ x.T) < 1e-4
        a, b, theirs = per_token_cast_to_fp8(x, False), random_fp8(128, 256, block_rows=128, device="cuda"), d.clone()
        deep_gemm.fp8_gemm_nt(a, b, d)
        ours.real.attribute("fp8_gemm_nt")(a, b, theirs)
        assert error(d, theirs) < 1e-3
    """
    run(code, Path(__file__).parents[1] / "support")


@pytest.mark.gpu
@needs_the_real_one
def test_a_plugin_goes_in_front_of_the_real_deep_gemm():
    code = """
        import deep_gemm
        from helpers import FP8, error, random_fp8, same_bits
        from moe_runtime.stacks.rerouting import reroute

        def kernels_of(*args):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                deep_gemm.fp8_gemm_nt(*args), torch.cuda.synchronize()
            return " ".join(event.name for event in profile.events() if event.device_type.name == "CUDA")

        a, b = random_fp8(128, 256, device="cuda"), random_fp8(128, 256, block_rows=128, device="cuda")
        theirs, got, want = torch.zeros(3, 128, 128, device="cuda").bfloat16()
        assert "deep_gemm" in kernels_of(a, b, theirs)
        reroute(deep_gemm, "server")
        assert "deep_gemm" not in kernels_of(a, b, got)
        ours.fp8_gemm_nt(a, b, want)
        assert same_bits(got, want) and error(got, theirs) < 1e-3
        deep_gemm.set_num_sms(64)
        assert deep_gemm.get_num_sms() == ours.get_num_sms() == 64
        q, ones = torch.zeros(4, 16, 128, device="cuda").to(FP8), torch.ones(4, 16, device="cuda")
        ends = torch.zeros(4, device="cuda").int()
        with pytest.raises(Exception, match="Assertion error.*num_heads"):  # on Hopper it refuses 16 heads too
            deep_gemm.fp8_mqa_logits(q, (q[0], ones[0]), ones, ends, ends)
    """
    run(code, Path(__file__).parents[1] / "support")
