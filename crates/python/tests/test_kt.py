"""The stand-in for kt-kernel's wrapper, held to the real one."""

import ast
import functools
import inspect
import os
import subprocess
import sys
from pathlib import Path

import kt_kernel
import pytest
import torch
from conftest import EXPERTS, HIDDEN, TOP_K, WIDTH, apart, batch, error, reference, weights, write_folder
from tiletune import cpu, kt

SIZES = {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
COMMON = {"layer_idx": 3, **SIZES, "cpuinfer_threads": 1, "threadpool_count": 1, "chunked_prefill_size": 32}


@pytest.fixture
def without_a_gpu(monkeypatch):
    """kt-kernel pins its buffers and queues on a stream, which both need one."""
    monkeypatch.setenv("KT_FORCE_SYNC_SUBMIT", "1")
    for name in ("zeros", "empty", "full"):
        plain = functools.partial(lambda make, *a, pin_memory=False, **k: make(*a, **k), getattr(torch, name))
        monkeypatch.setattr(torch, name, plain)


def test_it_answers_as_kt_kernel_does_on_the_same_checkpoint(tmp_path, without_a_gpu):
    parts = weights()
    write_folder(tmp_path, apart(parts)[0])
    mask = torch.tensor([False, True, False, False])
    arguments = {**COMMON, "gpu_experts_mask": mask, "weight_path": str(tmp_path), "method": "BF16"}
    theirs, ours = kt_kernel.KTMoEWrapper(**arguments), kt.KTMoEWrapper(**arguments)
    for wrapper in (theirs, ours):
        wrapper.load_weights(torch.arange(EXPERTS))
    for tokens in (1, 7, 32):
        hidden, ids, factors = batch(tokens)
        ids[0] = torch.tensor([1, 2])
        want = theirs.forward(hidden, ids.int(), factors, 0)
        ours.submit_forward(hidden, ids.int(), factors, 0)
        got = ours.sync_forward(hidden, 0)
        assert (got.shape, got.dtype) == (want.shape, want.dtype) and error(got, want) < 0.03
        assert error(want, reference(parts, hidden, ids, factors * ~mask[ids])) < 0.01


def test_it_takes_the_arguments_of_kt_kernel_and_of_sglang():
    ours = list(inspect.signature(kt.KTMoEWrapper).parameters)
    assert ours[:16] == list(inspect.signature(kt_kernel.KTMoEWrapper.__new__).parameters)[1:17]
    files = list(Path(os.environ["TILETUNE_TEST_ENGINES"]).glob("sglang-*/sglang/srt/layers/moe/kt_ep_wrapper.py"))
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)]
    calls = [node for node in nodes if ast.unparse(node.func) == "KTMoEWrapper"]
    assert len(calls) == len(files) > 0
    assert {keyword.arg for call in calls for keyword in call.keywords} <= set(ours)
    used = {ast.unparse(node.func) for node in nodes}
    assert {name.split(".")[2] for name in used if name.startswith("self.wrapper.")} <= set(dir(kt.KTMoEWrapper))


def test_the_map_fills_slots_and_the_first_are_the_gpus():
    parts, order, (hidden, ids, factors) = weights(), torch.tensor([2, 0, 3, 0]), batch(100)
    wrapper = kt.KTMoEWrapper(**COMMON, num_gpu_experts=1, method="AMXINT8")
    with pytest.raises(cpu.Error, match="load_weights has not been called"):
        wrapper.forward(hidden, ids, factors, 0)
    wrapper.load_weights_from_tensors(*parts, order)
    got = wrapper.forward(hidden, ids, factors, 0)
    assert error(got, reference(parts, hidden, order[ids], factors * (ids > 0))) < 0.03


def test_the_printed_folder_stands_in_for_the_package():
    folder = subprocess.check_output([sys.executable, "-m", "tiletune.kt"], text=True).strip()
    path = os.pathsep.join([folder, *sys.path])
    script = "from kt_kernel import KTMoEWrapper; print(KTMoEWrapper.__module__)"
    assert subprocess.check_output([sys.executable, "-c", script], env={"PYTHONPATH": path}) == b"tiletune.kt\n"
