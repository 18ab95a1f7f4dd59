"""Each kernel gets each argument in the field that is meant for it. Needs no GPU and no compiler."""

import inspect
import itertools
import re
from importlib import resources

import pytest
import torch

import gemm_launcher_cases  # noqa: F401
import moe_kernels
from fake_device import NamedTensors, fake_device
from launcher_cases import CASES
from moe_kernels import backend, launch_cache, native, reference
from moe_kernels.formats import ExpertKind, empty_quantized
from moe_kernels.jit import programs
from moe_kernels.jit.params.permute import LookUpParams, TickParams
from moe_kernels.jit.programs import PROGRAMS

CPU = torch.device("cpu")
programs.for_serving(ExpertKind()), programs.for_training(ExpertKind())  # lists them
STRUCTS = {declared for program in PROGRAMS.values() for declared in program.kernels.values()}
NESTED = {field.nested for declared in STRUCTS for field in declared.FIELDS if field.nested}
NESTED |= {field.nested for declared in NESTED for field in declared.FIELDS if field.nested}


def launches_of(case):
    with fake_device() as device:
        numbers = case(tensors := NamedTensors())
    return device.launches, tensors, {name: float(value) for name, value in re.findall(r"(\S+)=(\S+)", numbers)}


@pytest.mark.parametrize("name", CASES)
def test_each_field_holds_the_argument_of_its_name(name):
    launches, tensors, numbers = launches_of(CASES[name])
    assert {*tensors, *numbers} <= {path for launch in launches for path in launch.fields}
    for launch in launches:
        for path, value in launch.fields.items():
            first, *rest = value if isinstance(value, tuple) else (value,)
            assert first == (tensors[path].data_ptr() if path in tensors else numbers.get(path, 0)), path
            if len(rest) == 3 and path in tensors:  # a view
                tensor = tensors[path]
                strides = [(0, 0, *tensor.stride())[-3:], (0, *tensor.stride(), 1)[-3:]]
                assert rest in [[unit * s for s in each] for each in strides for unit in (1, tensor.itemsize)], path


def test_the_cases_tell_any_two_fields_of_a_struct_apart():
    """So the test above fails whichever two a launcher swaps."""
    seen = {declared: [] for declared in STRUCTS}
    for case in CASES.values():
        for launch in launches_of(case)[0]:
            seen[PROGRAMS[launch.program].kernels[launch.kernel]].append(launch.fields)
    for declared, launches in seen.items():
        assert launches, f"no case packs {declared.__name__}"
        structs = {path: re.sub(r"[a-z]\w*(\.\d+)?$", "", path) for path in launches[0]}
        for a, b in itertools.combinations(structs, 2):
            if structs[a] == structs[b] and not a.startswith("gemms.1."):  # the code that packs gemms.0 packs it
                assert any(fields[a] != fields[b] for fields in launches), (declared.__name__, a, b)


def cuda_text(folder):
    return "".join(cuda_text(f) if f.is_dir() else f.read_text() for f in folder.iterdir() if f.name != "__pycache__")


@pytest.mark.parametrize("declared", sorted(STRUCTS | NESTED, key=str), ids=lambda declared: declared.__name__)
def test_a_declaration_has_the_fields_of_the_cuda_struct_in_their_order(declared):
    """Where there is NVRTC, compiling any program also checks their offsets, sizes and types."""
    text = re.sub(r"//.*|static constexpr .*", "", cuda_text(resources.files("moe_kernels") / "cuda"))
    (body,) = re.findall(rf"struct {declared.__name__} {{(.*?)(?:}};|DEVICE|template)", text, re.DOTALL)
    fields = (*declared.FIELDS, *filter(None, [declared.SCRATCH]))
    assert re.findall(r"(\w+)(?:\[\w+\])?[,;]", body) == [field.name for field in fields]


def test_a_missing_unknown_positional_or_mistyped_field_is_an_error():
    with pytest.raises(TypeError, match=r"missing .* 'host_copy'"):
        TickParams(counter=None)
    with pytest.raises(TypeError, match="unexpected keyword argument 'count'"):
        TickParams(counter=None, host_copy=None, count=None)
    with pytest.raises(TypeError, match="positional"):
        TickParams(None, None)
    with pytest.raises(TypeError, match="ids must be Ids"):
        LookUpParams(ids=TickParams(counter=None, host_copy=None), table=None, out=None)


def test_the_fake_device_replays_and_leaves_nothing_behind():
    x, weights = empty_quantized((5, 256), CPU), empty_quantized((384, 256), CPU, 128)
    out = torch.empty(5, 384, dtype=torch.bfloat16)
    with fake_device() as device:
        assert backend.kernels_for(CPU) is native
        for _ in range(2):
            moe_kernels.dense_gemm(x, weights, out=out)
        (recording,) = launch_cache.recordings()
        assert recording.replay and device.launches == [device.launches[0]] * 2
    assert backend.kernels_for(CPU) is reference and not launch_cache.recordings()


@pytest.mark.parametrize("name", reference.__all__)
def test_both_backends_and_the_protocol_have_one_signature(name):
    def parameters(owner):
        return [(p.name, p.default) for p in inspect.signature(getattr(owner, name)).parameters.values()]

    assert parameters(native) == parameters(reference) == parameters(backend.Kernels)[1:]
