"""Builds models with an engine's own code, and says which weights one rank has.

    servers.py PACKAGE [EARLIER] < questions.json

A question has the path of a model's config, and a layout. Its answer has the `linear` layers that take the model's
quantisation, as [N, K], and the `experts`, as [E, N, hidden, top-k, scale block]; or else the engine's `refusal`.

vLLM leaves some models' linear layers to transformers. Those are built by the EARLIER release, which has code for them.
"""

from __future__ import annotations

import dataclasses
import json
import re
import sys
from pathlib import Path

from lifting import STUB, Loose, Package

# The language models inside some that also see.
INNER = {
    "Gemma3ForConditionalGeneration": "Gemma3ForCausalLM",
    "Llama4ForConditionalGeneration": "Llama4ForCausalLM",
    "Qwen3VLMoeForConditionalGeneration": "Qwen3MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration": "Qwen3_5MoeForCausalLM",
}


class Layer:
    """torch's `Module`."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        if name.startswith("__") or name == "output_sizes":
            raise AttributeError(name)
        return STUB

    def __init_subclass__(cls, **_):
        pass

    register = staticmethod(lambda *_, **__: STUB)


class Struct:
    """msgspec's."""

    def __init_subclass__(cls, **_):
        dataclasses.dataclass(cls)


class Config:
    """transformers' base of configs."""

    def __init__(self, **fields):
        self.__dict__.update(fields)

    def __contains__(self, name):
        return name in self.__dict__

    def get_text_config(self):
        return self


class Quantization(Loose):
    """Notes each linear layer that would take the model's quantisation."""

    def __init__(self, server, stated):
        block = stated.get("weight_block_size")
        super().__init__(server=server, stated=stated, weight_block_size=block, packed_modules_mapping={})

    def get_name(self):
        return self.stated.get("quant_method", "")

    def can_fuse_shared_expert(self):
        return True

    def get_quant_method(self, layer, prefix):
        if type(layer).__name__ == "FusedMoE":
            return Loose(create_weights=self.server.moe)
        ignored = self.stated.get("modules_to_not_convert", []) if self.weight_block_size else []
        return Loose(create_weights=STUB if self.server.is_skipped(prefix, ignored) else self.create_weights)

    def create_weights(
        self, layer, input_size_per_partition, output_partition_sizes, input_size, output_size, *_, **more
    ):
        sizes = input_size_per_partition, output_partition_sizes, input_size, output_size
        if self.weight_block_size:
            self.server.validate(layer, self, *sizes, more)
        self.server.linear.add((sum(output_partition_sizes), input_size_per_partition))


class Server:
    def __init__(self, root, followed, given):
        nn = Loose(Module=Layer, Embedding=Layer, ModuleList=list)
        cuda = Loose(get_device_capability=lambda *_: (9, 0))
        given = {"nn": nn, "torch": Loose(nn=nn, cuda=cuda), "logger": STUB, "make_layers": self.make_layers, **given}
        given |= {"msgspec": Loose(Struct=Struct)}
        given |= dict.fromkeys(["PretrainedConfig", "PreTrainedConfig"], Config)
        given |= dict.fromkeys(["PluggableLayer", "CustomOp", "PreTrainedModel"], Layer)
        self.root, self.engine = root, Package(root, followed, given)
        self.classes = {}
        for path in (path for folder in self.FOLDERS for path in root.glob(f"{folder}/*.py")):
            module = ".".join(path.relative_to(root).with_suffix("").parts)
            text = path.read_text("utf-8")
            self.classes |= {name: f"{module}:{name}" for name in re.findall(r"^class (\w+ForCausalLM)\b", text, re.M)}

    def answer(self, question):
        self.layout, self.linear, self.experts = Loose(**question["layout"]), set(), set()
        outer = json.loads(Path(question["config"]).read_text("utf-8"))
        fields = outer.get("text_config") or outer.get("llm_config") or outer
        name = (fields.get("architectures") or outer["architectures"])[0]
        name = INNER.get(name, name)
        self.quantization = Quantization(
            self, outer.get("quantization_config") or fields.get("quantization_config") or {}
        )
        try:
            self.build(name, self.config({**fields, "architectures": [name]}), question)
        except (AssertionError, ValueError) as refusal:
            return {"refusal": repr(refusal)}
        return {"linear": sorted(self.linear), "experts": sorted(self.experts)}

    def config(self, stated):
        """What transformers would add, and the engine's own class where the model needs its properties."""
        count, family = stated["num_hidden_layers"], stated["model_type"]
        rope = {"rope_theta": 1e4, "rope_type": "default", **(stated.get("rope_scaling") or {})}
        fields = dict(num_key_value_heads=stated["num_attention_heads"], rope_parameters=rope, dtype=STUB)
        fields |= dict(tie_word_embeddings=False, pad_token_id=None)
        if family.startswith(("gemma", "llama4")):
            fields |= dict.fromkeys(["vocab_size", "max_position_embeddings", "floor_scale", "attn_scale"], 1024)
            fields |= dict.fromkeys(["attn_temperature_tuning", "attention_bias", "attn_logit_softcapping"])
            fields |= dict(layer_types=["full_attention"] * count, hidden_activation="gelu_pytorch_tanh")
            fields |= dict(rms_norm_eps=1e-6, final_logit_softcapping=None)
            rope |= {"full_attention": dict(rope), "sliding_attention": dict(rope)}
            stated = stated | {"no_rope_layers": [1] * count}
        if step := stated.get("full_attention_interval"):
            fields["layer_types"] = ["linear_attention" if (at + 1) % step else "full_attention" for at in range(count)]
        fields |= {name: value for name, value in stated.items() if value is not None or name not in fields}
        return self.engine[self.CONFIGS[family]](**fields) if family in self.CONFIGS else Config(**fields)


class Vllm(Server):
    FOLDERS = ["model_executor/models"]
    CONFIGS = {}

    def __init__(self, root, earlier=None):
        def group(size):
            ranks = Loose(size=lambda: size, rank=int)
            return Loose(world_size=size, rank_in_group=0, is_first_rank=True, is_last_rank=True, device_group=ranks)

        given = {
            "get_tensor_model_parallel_world_size": lambda: self.layout.tp,
            "get_tensor_model_parallel_rank": lambda: 0,
            "get_dp_group": lambda: group(self.layout.dp),
            "get_ep_group": lambda: group(self.layout.tp * self.layout.dp),
            "get_pp_group": lambda: group(1),
            "get_pcp_group": lambda: group(1),
            "get_current_vllm_config": lambda: self.vllm_config,
            "resolve_quant_method": lambda config, layer, prefix: config.get_quant_method(layer, prefix),
            "FusedMoEFactory": self.moe,
            "get_quark_ocp_mx_group_size": lambda *_: None,
        }
        followed = [
            r"models\.(?!interfaces)",
            "transformers_utils.configs",
            r"layers\.linear",
            "mamba_mixer2:Mamba",
            r"mamba\.gdn",
            ":divide",
            ":round_up",
        ]
        self.earlier = earlier and Vllm(earlier)
        super().__init__(root, followed, given)

    def make_layers(self, count, make, prefix):
        return 0, count, [make(prefix=f"{prefix}.{index}") for index in range(min(count, self.layout.layers))]

    def is_skipped(self, prefix, ignored):
        return self.engine["model_executor.layers.quantization.utils.quant_utils:is_layer_skipped"](prefix, ignored)

    def validate(self, layer, quantization, part_k, parts_n, k, n, _):
        validate = self.engine["model_executor.layers.quantization.utils.fp8_utils:validate_fp8_block_shape"]
        validate(layer, k, n, part_k, parts_n, quantization.weight_block_size)

    def build(self, name, config, question):
        layout = self.layout
        parallel = Loose(
            tensor_parallel_size=layout.tp,
            data_parallel_size=layout.dp,
            enable_expert_parallel=layout.ep,
            all2all_backend="allgather_reducescatter",
            eplb_config=Loose(num_redundant_experts=0),
        )
        rules = self.engine["config.parallel:ParallelConfig"]
        parallel.use_sequence_parallel_moe = rules.use_sequence_parallel_moe.fget(parallel)
        model = Loose(hf_config=config, hf_text_config=config, use_mla=True, is_moe=bool(question["experts"]))
        model.model_arch_config = Loose(total_num_attention_heads=config.num_attention_heads)
        model.multimodal_config, rules = None, self.engine["config.model:ModelConfig"]
        model._verify_with_expert_parallelism = lambda: rules._verify_with_expert_parallelism(model)
        rules.verify_with_parallel_config(model, parallel)
        self.vllm_config = Loose(model_config=model, parallel_config=parallel, quant_config=self.quantization)
        self.vllm_config.mamba_config = Loose(prefill_backend="triton")
        if name in self.classes:
            self.engine[self.classes[name]](vllm_config=self.vllm_config)
            return
        answer = self.earlier.answer(question)
        assert "refusal" not in answer, answer
        self.linear.update(answer["linear"])
        if question["experts"]:
            self.moe(*question["experts"])

    def moe(self, num_experts, top_k, hidden_size, intermediate_size, has_bias=False, **_):
        folder, layout, block = "model_executor.layers.fused_moe", self.layout, self.quantization.weight_block_size
        make = self.engine[f"{folder}.config:FusedMoEParallelConfig"].make
        split = make(layout.tp, 1, layout.dp, 1, self.vllm_config.parallel_config)
        moe = Loose(moe_parallel_config=split, intermediate_size=intermediate_size, hidden_dim=hidden_size)
        moe.tp_size, moe.ep_size, moe.has_bias = split.tp_size, split.ep_size, has_bias
        moe.max_num_tokens, moe.is_act_and_mul = 1, True
        self.engine[f"{folder}.config:FusedMoEConfig"].__post_init__(moe)
        if block:
            # With `--moe-backend triton`.
            refined = self.engine[f"{folder}.oracle.fp8:refine_fp8_moe_block_shape"](moe, block)
            if not refined:
                self.engine[f"{folder}.oracle.fp8:pad_tp_shard_to_weight_blocks"](moe, block)
                validate = self.engine[
                    "model_executor.layers.quantization.utils.fp8_utils:validate_fp8_block_shape_moe"
                ]
                validate(moe.intermediate_size_per_partition, block)
            block = refined or block
        for rank in range(split.ep_size):
            local = self.engine[f"{folder}.expert_map_manager:determine_expert_map"](split.ep_size, rank, num_experts)[
                0
            ]
            assert local > 0, "its kernel cannot run on a rank that has no expert"
            self.experts.add((local, moe.intermediate_size_per_partition, hidden_size, top_k, block and tuple(block)))
        return STUB


class Sglang(Server):
    FOLDERS = ["srt/models"]
    CONFIGS = {
        "nemotron_h": "srt.configs.nemotron_h:NemotronHConfig",
        "qwen3_5_moe_text": "srt.configs.qwen3_5:Qwen3_5MoeTextConfig",
        "qwen3_next": "srt.configs.qwen3_next:Qwen3NextConfig",
    }

    def __init__(self, root):
        given = {
            "get_parallel": lambda: self.parallel,
            "get_exec": lambda: Loose(moe=Loose(ep_num_redundant_experts=0)),
            "get_model": lambda: Loose(shared_experts=self.shared_experts),
            "get_moe_a2a_backend": lambda: Loose(is_none=lambda: True),
            "get_group_rank_size": lambda group: (0, group.world_size if group else 1),
            "get_moe_impl_class": lambda _: self.engine["srt.layers.moe.fused_moe_triton.layer:FusedMoE"],
            "make_pp_layers": lambda count, *rest, **options: (self.make_layers(count, *rest, **options), 0, count),
            "declare_attn": lambda *_, **__: Loose(ordinary_tp_group=None),
            "declare_ffn": lambda *_, **facts: Loose(**facts),
            "create_kt_config_from_server_args": lambda *_: None,
            "is_dp_attention_enabled": lambda: self.layout.dp > 1,
            "is_cuda": lambda: True,
            "add_prefix": lambda name, prefix: f"{prefix}.{name}" if prefix else name,
        }
        followed = [
            r"srt\.models\.",
            r"srt\.configs\.(?!model_config)",
            r"layers\.linear",
            ":MambaMixer2",
            ":divide",
            ":is_deepseek_dsa",
            ":FusedMoE$",
            ":linear_attn_parallel_group",
            "fused_shared_experts",
            ":current_shared_experts",
            "shared_experts_fusion_disabled",
            ":is_dense_ffn_fully_dp",
        ]
        super().__init__(root, followed, given)

    def make_layers(self, count, make, prefix="", **options):
        return [make(idx=index, prefix=f"{prefix}.{index}") for index in range(min(count, self.layout.layers))]

    def is_skipped(self, prefix, ignored):
        return self.engine["srt.layers.quantization.utils:is_layer_skipped"](prefix, ignored)

    def validate(self, layer, quantization, part_k, parts_n, k, n, more):
        validate = self.engine["srt.layers.quantization.fp8:Fp8LinearMethod"].validate_block_quant_shapes
        validate(layer, quantization, k, part_k, n, sum(parts_n), parts_n, more.get("skip_block_quant_check"))

    def build(self, name, config, _):
        tp, dp = self.layout.tp, self.layout.dp
        sizes = dict(
            tp_size=tp, attn_cp_size=1, attn_dp_size=dp, moe_ep_size=tp if self.layout.ep else 1, moe_dp_size=1
        )
        sizes |= self.engine["srt.runtime_context:derive_parallel_widths"](**sizes, dcp_size=1, dcp_enabled=False)
        ranks = dict.fromkeys(["tp_rank", "attn_tp_rank", "moe_ep_rank", "moe_tp_rank"], 0)
        groups = {
            f"{name}_group": Loose(world_size=sizes[f"{name}_size"], rank_in_group=0) for name in ("tp", "attn_tp")
        }
        first = Loose(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)
        self.parallel = Loose(**sizes, **ranks, **groups, pp_group=first, dcp_size=1, attn_dp_enabled=dp > 1)
        model = self.engine[self.classes[name]]
        self.shared_experts = self.engine["srt.layers.moe.utils:resolve_shared_experts_config"](
            model, config, self.quantization
        )
        model(config=config, quant_config=self.quantization)

    def moe(self, layer, num_experts, hidden_size, intermediate_size_per_partition, **_):
        fp8, width = self.engine.module("sglang.srt.layers.quantization.fp8"), intermediate_size_per_partition
        if block := self.quantization.weight_block_size:
            sizes = dict(intermediate_size_per_partition=width, hidden_size=hidden_size)
            triton = Loose(is_triton=lambda: True)
            block, down = fp8["_tp_refined_moe_block_sizes"](
                weight_block_size=block, moe_tp_size=layer.moe_tp_size, runner_backend=triton, activation="", **sizes
            ) or (block, block)
            fp8["get_moe_weight_sizes"] = lambda *_, **__: (STUB,) * 3
            fp8["Fp8MoEMethod"].create_fp8_moe_weight_(
                layer,
                num_experts,
                hidden_size,
                width,
                True,
                Loose(activation_scheme="dynamic"),
                False,
                True,
                False,
                STUB,
                weight_block_size=block,
                w2_weight_block_size=down,
            )
        self.experts.add((num_experts, width, hidden_size, layer.top_k, block and tuple(block)))


if __name__ == "__main__":
    root, *earlier = map(Path, sys.argv[1:])
    server = {"vllm": Vllm, "sglang": Sglang}[root.name](root, *earlier)
    json.dump([server.answer(question) for question in json.load(sys.stdin)], sys.stdout)
