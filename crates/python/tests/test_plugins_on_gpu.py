"""Each hook beside the engine's own layer, on the same inputs. It needs a GPU and one engine, named by ENGINE."""

import json
import os
import sys
from pathlib import Path

import pytest

ENGINE = os.environ.get("ENGINE", "vllm")
MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 6,
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
EXPERTS = {"kind": "experts", "experts": 16, "ranks": 1, "top_k": 4, "hidden": 1024, "width": 384, "gated": True}
EXPERTS |= {"quantised": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
LORA = {"kind": "lora", "input": 1024, "slices": [512, 128, 128], "rank": 16, "chunk_size": 16}
MOT = {"kind": "mot", "n": 768, "k": 1024, "fp16": False}
# Under expert parallelism vLLM would take FlashInfer, whose weights are in another order.
SPREAD = {"vllm": ["--enable-expert-parallel", "--moe-backend", "triton"]}.get(ENGINE, [])
LAYERS = {
    "linear": (FP8, [], {"kind": "linear", "n": 1536, "k": 1024}),
    "experts": (None, [], EXPERTS | {"quantised": False}),
    "gelu experts": (FP8, [], EXPERTS | {"activation": "gelu"}),
    "norm and linear": (FP8, [], {"kind": "normed", "n": 1536, "k": 1024}),
    "norm and mlp": (FP8, [], {"kind": "mlp", "width": 1536, "k": 1024}),
    "fp8 experts": (FP8, [], EXPERTS),
    "a share of the experts": (FP8, SPREAD, EXPERTS | {"ranks": 4}),
}
# SGLang keeps GPTQ's scales in float16.
LAYERS["int4 experts"] = GPTQ, ["--dtype", "float16"] * (ENGINE == "sglang"), EXPERTS | {"packed": True}
if ENGINE == "sglang":
    LAYERS |= {name: (None, [], LORA | {"expands": name == "expand"}) for name in ("shrink", "expand")}
if ENGINE == "vllm-omni":
    LAYERS = {name: (None, [], MOT | {"fp8": name == "fp8 mot"}) for name in ("mot", "fp8 mot")}


@pytest.mark.parametrize("name", LAYERS)
def test_the_native_kernel_gives_the_engines_output(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "engines/src/rival"), *sys.path])
    from native import offer_of
    from worker import Worker

    (stored, flags, layer), worker = LAYERS[name], Worker()
    (tmp_path / "config.json").write_text(json.dumps(MODEL | ({"quantization_config": stored} if stored else {})))
    worker.open(ENGINE, str(tmp_path), flags)
    side = worker.untouched
    with side.in_force():
        _, offer = offer_of(side, layer)
        difference = offer.difference([1, 7, 33, 1031])
        assert name not in ("experts", "fp8 experts") or len(offer.routed()) == 1
    print(f"{offer.layer} beside {offer.rival}: {difference:.4f}")
    assert difference < offer.tolerance / 2
