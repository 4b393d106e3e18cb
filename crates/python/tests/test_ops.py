"""The operators where there is no GPU."""

import subprocess
import sys

import pytest
import torch
from tiletune import ops
from torch._subclasses import FakeTensorMode


def test_the_entry_points_are_idle_and_load_nothing():
    program = """
import sys
from importlib.metadata import distribution
points = [point for point in distribution("tiletune").entry_points if point.name == "tiletune"]
[point.load()() for point in points]
assert "torch" not in sys.modules
print(*sorted(point.group for point in points))
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (ran.stdout, ran.stderr) == ("sglang.srt.plugins vllm.general_plugins vllm_omni.general_plugins\n", "")


def test_tensors_on_the_host_are_refused():
    weight = torch.zeros(128, 256).to(torch.float8_e4m3fn)
    with pytest.raises(ops.Error, match="not on a CUDA device"):
        ops.block_fp8_linear(torch.zeros(4, 256, dtype=torch.bfloat16), weight, torch.ones(1, 2))


@pytest.mark.parametrize(
    ("scales", "words"),
    [
        ([(4, 3), (4, 3)], "not one for each expert, row or"),
        ([(4, 2, 2), (4,)], "of one kind"),
        ([(4,)], "of one kind"),
    ],
)
def test_scales_that_fit_no_layout_are_refused(scales, words):
    x, ids = torch.zeros(1, 256, dtype=torch.bfloat16), torch.zeros(1, 2, dtype=torch.int32)
    with pytest.raises(ops.Error, match=words):
        ops.experts(x, ids, ids.float(), torch.zeros(4, 256, 256), torch.zeros(4, 256, 128), *map(torch.ones, scales))


def test_a_compiler_is_told_each_output():
    with FakeTensorMode():
        x, weight, other = (torch.empty(shape, dtype=torch.float16) for shape in ((5, 256), (384, 256), (2, 48, 256)))
        own, lists = torch.ops.tiletune, [x] * 4
        outputs = [
            own.block_fp8_linear(x[None], weight, x),
            own.block_fp8_linear(x, weight, x, x),
            own.experts(x, *lists),
            own.lora_shrink(x, other, 3, *lists),
            own.mot_linear(x, x, x, weight, weight),
        ]
    assert [tuple(each.shape) for each in outputs] == [(1, 5, 384), (5, 384), (5, 256), (5, 48), (5, 384)]
    assert [each.dtype == torch.bfloat16 for each in outputs] == [False, True, False, False, False]
