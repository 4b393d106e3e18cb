"""vllm-omni's Mixture-of-Transformers linear layers."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._kernels import FP8
from .choices import Choices
from .offer import FP8_TOLERANCE, PLAIN_TOLERANCE, Function, Gate, Left, Offer, named, normal

# An image is one text token, its VAE tokens, and one more text token.
IMAGE_TOKENS = 1026


class Mot(Offer):
    rival = "Triton MoT"

    def __init__(self, module: Any) -> None:
        self.module, self.dtype, self.is_fp8 = module, module.params_dtype, module.weight.dtype == FP8
        if not self.is_fp8 and module.weight.dtype != self.dtype:
            raise Left(f"its weights are {named(module.weight.dtype)}")
        self.hooked = module, "_mot_gemm_fp8_w8a8" if self.is_fp8 else "_mot_gemm_unquantized"
        self.tolerance = FP8_TOLERANCE if self.is_fp8 else PLAIN_TOLERANCE
        n, self.k = self.weights()[0].shape
        self.layer = f"MoT linear {n}x{self.k} in {'FP8 and ' * self.is_fp8}{named(self.dtype)}"

    def weights(self) -> list[Tensor]:
        """The engine keeps a transposed view of FP8 ones."""
        return [side.weight.t() if self.is_fp8 else side.weight for side in (self.module, self.module.gen_exp)]

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        device = self.module.weight.device
        rows = torch.arange(tokens, device=device)
        is_text = (rows + 1) % IMAGE_TOKENS < 2
        return [(normal("x", (tokens, self.k), self.dtype, device), rows[is_text], rows[~is_text])]

    def run(self, *inputs: Any) -> Tensor:
        return self.module._mot_gemm_dispatch(*inputs)

    def hook(self, engine: Function, gate: Gate) -> Function:
        sides = self.module, self.module.gen_exp

        def product(x: Tensor, text_rows: Tensor, vae_rows: Tensor, text_bias: Any, vae_bias: Any) -> Tensor:
            # A compiled graph cannot catch a refusal, so what may vary between calls is looked at here.
            is_known = x.dim() == 2 and x.dtype == self.dtype and (text_bias is None) == (vae_bias is None)
            is_known = is_known and all(each.is_contiguous() for each in (x, text_rows, vae_rows))
            is_known = is_known and text_rows.dtype == vae_rows.dtype == torch.int64
            if is_known and text_rows.numel() + vae_rows.numel() == x.shape[0] and gate.takes(x.shape[0]):
                scales = [side.weight_scale for side in sides if self.is_fp8]
                operands = [*self.weights(), text_bias, vae_bias, *scales]
                try:
                    return ops.mot_linear(x, text_rows, vae_rows, *operands)
                except ops.Error as error:
                    gate.refused(error)
            return engine(x, text_rows, vae_rows, text_bias, vae_bias)

        return product


def offers(module: Any) -> Iterator[Offer]:
    if hasattr(type(module), "_mot_gemm_dispatch"):
        yield Mot(module)


def start() -> None:
    from vllm_omni.diffusion.model_loader.diffusers_loader import DiffusersPipelineLoader

    load_model = DiffusersPipelineLoader.load_model

    @functools.wraps(load_model)
    def load_and_hook(*arguments: Any, **rest: Any) -> Any:
        model = load_model(*arguments, **rest)
        Choices("vllm-omni").follow(model.modules(), offers)
        return model

    DiffusersPipelineLoader.load_model = load_and_hook
