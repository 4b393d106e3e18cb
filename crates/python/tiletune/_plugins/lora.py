"""SGLang's chunked LoRA kernels. Its backend serves every layer, so a call is told by the weights that it is given."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from sglang.srt.lora.backend import chunked_backend
from sglang.srt.lora.utils import LoRABatchInfo
from torch import Tensor

from .. import _kernels
from .._library import Error
from .offer import PLAIN_TOLERANCE, Function, Gate, Offer, named, normal

SHRINK, EXPAND = "chunked_sgmv_lora_shrink_forward", "chunked_sgmv_lora_expand_forward"
# A seeded batch takes so many adapters in turn, a token at a time up to this many tokens and in runs beyond.
ADAPTERS, MOST_DECODED = 3, 256


@functools.cache
def hooks(name: str) -> tuple[Function, dict[int, Function]]:
    """The engine's function, and what stands in for it by the address of the weights."""
    engine = getattr(chunked_backend, name)
    by_weights: dict[int, Function] = {}

    def dispatch(x: Tensor, weights: Tensor, **rest: Any) -> Any:
        run = engine if torch.compiler.is_compiling() else by_weights.get(weights.data_ptr(), engine)
        return run(x=x, weights=weights, **rest)

    setattr(chunked_backend, name, dispatch)
    return engine, by_weights


def segments(batch: Any) -> tuple[Tensor, ...]:
    """A graph's lists end in empty segments, and any other batch's are just long enough."""
    if batch.permutation is None:
        raise Error("its batch is not grouped by adapter")
    return batch.seg_indptr, batch.weight_indices, batch.lora_ranks, batch.permutation


class Lora(Offer):
    tolerance = PLAIN_TOLERANCE

    def __init__(self, expands: bool, weights: Tensor, slices: Sequence[int], chunk: int) -> None:
        """`weights` are a pool's, and `chunk` is the server's largest."""
        self.expands, self.weights, self.slices, self.chunk = expands, weights, tuple(slices), max(chunk, 16)
        self.name, self.rival = EXPAND if expands else SHRINK, f"csgmv in chunks of up to {self.chunk}"
        self.rank = weights.shape[2] if expands else weights.shape[1] // len(slices)
        sizes = f"expand to {'+'.join(map(str, slices))}" if expands else f"shrink {len(slices)}x{weights.shape[2]}"
        self.layer = f"LoRA {sizes} at rank {self.rank} in {named(weights.dtype)}"

    def for_trial(self) -> Offer:
        """A pool is empty as the server starts."""
        like = self.weights
        weights = normal("weights", like.shape, like.dtype, like.device) * like.shape[2] ** -0.5
        return Lora(self.expands, weights, self.slices, self.chunk)

    def batch(self, tokens: int) -> Any:
        pool, device = self.weights.shape[0], self.weights.device
        chunk = min(self.chunk, 128 if tokens >= 256 else 32 if tokens >= 64 else 16)
        run, adapters = 1 if tokens <= MOST_DECODED else MOST_DECODED, min(ADAPTERS, pool)
        rows = [[row for row in range(tokens) if row // run % adapters == slot] for slot in range(adapters)]
        cuts = [(slot, min(chunk, len(own) - at)) for slot, own in enumerate(rows) for at in range(0, len(own), chunk)]
        words = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        return LoRABatchInfo(
            use_cuda_graph=False,
            bs=-(-tokens // run),
            num_segments=len(cuts),
            seg_indptr=words([0, *itertools.accumulate(length for _, length in cuts)]),
            weight_indices=words([slot for slot, _ in cuts]),
            lora_ranks=words([self.rank] * pool),
            scalings=torch.full((pool,), 0.5, dtype=torch.float32, device=device),
            max_len=chunk,
            seg_lens=None,
            permutation=words([row for own in rows for row in own]),
        )

    def inputs(self, tokens: int, turns: int) -> list[tuple[Any, ...]]:
        weights, count = self.weights, len(self.slices)
        x = normal(
            "x", (tokens, count * self.rank if self.expands else weights.shape[2]), weights.dtype, weights.device
        )
        if not self.expands:
            return [(x, self.batch(tokens), {"num_slices": count})]
        offsets = torch.tensor([0, *itertools.accumulate(self.slices)], dtype=torch.int32, device=weights.device)
        output = x.new_zeros(tokens, weights.shape[1])
        rest = {"slice_offsets": offsets, "max_slice_size": max(self.slices), "base_output": output}
        return [(x, self.batch(tokens), rest)]

    def run(self, *inputs: Any) -> Tensor:
        x, batch, rest = inputs
        product = getattr(chunked_backend, self.name)
        return product(x=x, weights=self.weights, batch_info=batch, **rest)

    def native(self, x: Tensor, weights: Tensor, batch: Any, rest: dict[str, Any]) -> Tensor:
        count = rest["slice_offsets"].shape[0] - 1 if self.expands else rest["num_slices"]
        if count != len(self.slices) or weights.shape != self.weights.shape:
            raise Error("its weights are cut in another way")
        if not self.expands:
            return _kernels.lora_shrink(x, weights, count, *segments(batch))
        output = x.new_zeros(x.shape[0], weights.shape[1]) if rest["base_output"] is None else rest["base_output"]
        _kernels.lora_expand(output, x, weights, self.slices, batch.scalings, *segments(batch))
        return output

    def hook(self, engine: Function, gate: Gate) -> Function:
        def product(x: Tensor, weights: Tensor, batch_info: Any, **rest: Any) -> Any:
            if gate.takes(x.shape[0]):
                try:
                    return self.native(x, weights, batch_info, rest)
                except Error as error:
                    gate.refused(error)
            return engine(x=x, weights=weights, batch_info=batch_info, **rest)

        return product

    def take(self, gate: Gate) -> Callable[[], None]:
        (engine, by_weights), address = hooks(self.name), self.weights.data_ptr()
        by_weights[address] = self.hook(engine, gate)
        return lambda: by_weights.__delitem__(address)


def offers(module: Any) -> Iterator[Offer]:
    """None for the embedding and the head, whose batches may name one adapter in two places."""
    own = vars(module)
    backend: Any = getattr(module, "lora_backend", None)
    shrink, expand = (own.get(f"{side}_buffer", own.get(f"{side}_buffer_qkv")) for side in "AB")
    if type(backend) is chunked_backend.ChunkedSgmvLoRABackend and shrink is not None and "output_offset_cpu" in own:
        slices = own["output_offset_cpu"].diff().tolist()
        yield Lora(False, shrink, slices, backend.max_chunk_size)
        yield Lora(True, expand, slices, backend.max_chunk_size)
