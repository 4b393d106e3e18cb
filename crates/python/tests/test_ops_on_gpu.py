"""The operators beside plain float32 torch. `pytest -k on_gpu` runs this on a machine with a GPU."""

import functools
import itertools
import threading

import pytest
import torch
from tiletune import _experts, ops

FP8 = torch.float8_e4m3fn
TOKENS = (0, 1, 7, 65, 1000)


@pytest.fixture(autouse=True)
def on_the_gpu():
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield


def off(ours, right):
    assert ours.shape == right.shape
    return float((ours.float() - right).norm() / right.norm().clamp(min=1e-30))


def quantised(shape, covers):
    """FP8 values, their scales, and the float32 that they stand for."""
    *stack, n, k = shape
    values = (64 * torch.randn(shape)).clamp(-448, 448).to(FP8)
    rows, columns = {"block": (128, 128), "channel": (1, k), "tensor": (n, k)}[covers]
    scales = (1 + torch.rand(*stack, -(-n // rows), -(-k // columns))) / (64 * k**0.5)
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :n, :k]
    return values, scales, values.float() * spread


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_linear_layer(dtype):
    weight, scales, exact = quantised((576, 1024), "block")
    for tokens in TOKENS:
        x = torch.randn(tokens, 1024, dtype=dtype)
        assert off(ops.block_fp8_linear(x, weight, scales), x.float() @ exact.T) < 0.035
    x = torch.randn(2, 3, 1024, dtype=dtype)
    assert off(ops.block_fp8_linear(x, weight, scales), x.float() @ exact.T) < 0.035

    x, x_scales = torch.randn(37, 1024).to(FP8), torch.rand(37, 8)
    right = (x.float() * x_scales.repeat_interleave(128, 1)) @ exact.T
    for laid_out in (x_scales, x_scales.T.contiguous().T):
        assert off(ops.block_fp8_linear(x, weight, scales, laid_out, dtype), right) < 0.004


def plain_experts(x, ids, weights, gate_up, down, first):
    output = torch.zeros(x.shape)
    for expert in range(len(gate_up)):
        gate, up = (x.float() @ gate_up[expert].T).chunk(2, -1)
        share = (weights * (ids == first + expert)).sum(-1, keepdim=True)
        output += share * ((torch.nn.functional.silu(gate) * up) @ down[expert].T)
    return output


@pytest.mark.parametrize(
    ("covers", "first", "every"), [(None, 0, 8), ("block", 8, 32), ("channel", 0, 8), ("tensor", 0, 8)]
)
def test_experts_with_padded_ids_and_a_share_of_them(covers, first, every):
    (gate_up, up_scales, exact_up), (down, down_scales, exact_down) = (
        quantised(shape, covers or "tensor") for shape in ((8, 768, 512), (8, 512, 384))
    )
    stored = (gate_up, down, up_scales, down_scales) if covers else (exact_up.bfloat16(), exact_down.bfloat16())
    for tokens in TOKENS:
        x = torch.randn(tokens, 512, dtype=torch.bfloat16)
        weights, ids = torch.rand(tokens, every).topk(3)
        ids[2::5] = -1
        ours = ops.experts(x, ids.int(), weights, *stored, first_expert=first, all_experts=every, factor=2.5)
        right = 2.5 * plain_experts(x, ids, weights, exact_up, exact_down, first)
        assert off(ours, right) < (0.07 if covers else 0.01)
        assert not ours[2::5].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_experts_from_logits_give_padding_nothing(dtype):
    gate_up, down = (torch.randn(shape, dtype=torch.bfloat16) / 20 for shape in ((8, 768, 512), (8, 512, 384)))
    for tokens in TOKENS:
        x, padding = torch.randn(tokens, 512, dtype=torch.bfloat16), torch.arange(tokens) % 5 == 2
        logits = (torch.rand(tokens, 8).argsort(1) / 4).to(dtype)
        best, ids = logits.float().topk(3)
        logits[padding], ids[padding] = float("nan"), -1
        ours = _experts.experts(x, _experts.Logits(logits, 3, padding), None, gate_up, down)
        assert off(ours, plain_experts(x, ids, best.softmax(-1), gate_up.float(), down.float(), 0)) < 0.01
        assert not ours[padding].any()


@pytest.mark.parametrize(
    ("count", "top_k", "dtype", "wide"),
    [(1000, 32, torch.float16, False), (130, 8, torch.bfloat16, False), (130, 8, torch.bfloat16, True)],
)
def test_of_equal_logits_the_lower_expert_wins_in_a_batch_of_any_size(count, top_k, dtype, wide):
    gate_up, down = (torch.randn(shape, dtype=dtype) / 8 for shape in ((count, 128, 64), (count, 64, 64)))
    for tokens in (1, 5, 33, 64, 65, 9000):
        x, logits = torch.randn(tokens, 64, dtype=dtype), torch.randint(-40, 0, (tokens, count)) / 32
        logits[1::2] += 1.2
        logits[:, 3] = -torch.inf
        logits = logits.to(torch.float32 if wide else dtype)
        best, ids = (each[:, :top_k] for each in logits.float().sort(descending=True, stable=True))
        ours = _experts.experts(x, _experts.Logits(logits, top_k), None, gate_up, down)
        assert off(ours, plain_experts(x, ids, best.softmax(-1), gate_up.float(), down.float(), 0)) < 0.01


def test_a_token_may_name_an_expert_twice_and_all_may_name_one():
    gate_up, down = (torch.randn(shape, dtype=torch.bfloat16) / 8 for shape in ((8, 128, 64), (8, 64, 64)))
    for tokens, count in itertools.product((3, 64, 9000), (1, 8)):
        x, ids = torch.randn(tokens, 64, dtype=torch.bfloat16), torch.randint(count, (tokens, 8))
        weights = torch.rand(tokens, 8)
        right = plain_experts(x, ids, weights, gate_up.float(), down.float(), 0)
        assert off(ops.experts(x, ids.int(), weights, gate_up, down), right) < 0.01


def test_mxfp4_experts_with_biases_as_gpt_oss_has_them():
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def stored(n, k):
        values, scales = torch.randint(256, (4, n, k // 2)), torch.randint(120, 123, (4, n, k // 32))
        nibbles = torch.stack([values & 15, values >> 4], -1).flatten(2)
        exact = torch.cat([sizes, -sizes])[nibbles] * torch.exp2(scales - 127.0).repeat_interleave(32, 2)
        return ops.Stored(values.byte(), scales.byte()), exact, torch.randn(4, n, dtype=torch.bfloat16)

    (gate_up, exact_up, up_bias), (down, exact_down, down_bias) = stored(192, 160), stored(160, 96)
    *packed, packing = ops.pack_experts(gate_up, down, torch.bfloat16, interleaved=True)
    more = {"gate_up_bias": torch.cat([up_bias[:, ::2], up_bias[:, 1::2]], 1), "down_bias": down_bias}
    more |= {"activation": "clamped_swiglu", "clamp": (1.5, 1.702, 1.0), "packing": packing}
    for tokens in TOKENS:
        x, (weights, ids) = torch.randn(tokens, 160, dtype=torch.bfloat16), torch.rand(tokens, 4).topk(2)
        both = torch.einsum("tk,tcnk->tcn", x.float(), exact_up[ids]) + up_bias[ids]
        gate, up = both[..., ::2].clamp(max=1.5), both[..., 1::2].clamp(-1.5, 1.5)
        each = torch.einsum("tck,tcnk->tcn", gate * torch.sigmoid(1.702 * gate) * (up + 1), exact_down[ids])
        right = ((each + down_bias[ids]) * weights[..., None]).sum(1)
        assert off(ops.experts(x, ids.int(), weights, *packed, **more), right) < 0.006


def adapted(tokens, ranks):
    """Each token's slot, and the lists of a batch that ends in empty segments."""
    slots = torch.randint(len(ranks), (tokens,))
    ends = list(itertools.accumulate(int((slots == slot).sum()) for slot in range(len(ranks))))
    lists = [0, *ends, tokens], [*range(len(ranks)), 0], ranks
    return slots, [*(torch.tensor(each, dtype=torch.int32) for each in lists), slots.argsort(stable=True).int()]


def test_lora_with_mixed_ranks_onto_part_of_a_wider_output():
    ranks, slices, scalings = [16, 0, 8, 16], [256, 64, 64], torch.rand(4)
    a, b = torch.randn(4, 48, 512, dtype=torch.bfloat16) / 16, torch.randn(4, 384, 16, dtype=torch.bfloat16)
    for tokens in TOKENS:
        x, wide = (torch.randn(tokens, width, dtype=torch.bfloat16) for width in (512, 400))
        (slots, batch), right = adapted(tokens, ranks), wide.float()
        for (slot, rank), (part, end) in itertools.product(enumerate(ranks), enumerate(itertools.accumulate(slices))):
            rows, columns = slots == slot, slice(end - slices[part], end)
            narrow = x[rows].float() @ a[slot, part * rank : (part + 1) * rank].float().T
            right[rows, columns] += scalings[slot] * narrow @ b[slot, columns, :rank].float().T
        ops.lora_expand(wide[:, :384], ops.lora_shrink(x, a, 3, *batch), b, slices, scalings, *batch)
        assert off(wide, right) < 0.006


@pytest.mark.parametrize("stored", [torch.bfloat16, FP8, torch.int8])
def test_a_mot_layer(stored):
    weights = [(32 * torch.randn(384, 512)).clamp(-127, 127).to(stored) for _ in range(2)]
    scales = [] if stored == torch.bfloat16 else [torch.rand(1 if stored == FP8 else 384) / 512 for _ in range(2)]
    biases = [torch.randn(384, dtype=torch.bfloat16) for _ in range(2)]
    for tokens in TOKENS:
        x, order = torch.randn(tokens, 512, dtype=torch.bfloat16), torch.randperm(tokens)
        rows, right = [order[: tokens // 3].clone(), order[tokens // 3 :].clone()], torch.zeros(tokens, 384)
        for side in range(2):
            product = x[rows[side]].float() @ weights[side].float().T
            right[rows[side]] = product * (scales[side] if scales else 1) + biases[side]
        assert off(ops.mot_linear(x, *rows, *weights, *biases, *scales), right) < (0.035 if stored == FP8 else 0.005)


@pytest.mark.parametrize("n", [3584, 4608])
@pytest.mark.parametrize("images, texts", [(1, 1), (1, 2), (1, 3), (2, 1), (2, 3), (2, 4), (2, 5)])
def test_a_few_text_rows_beside_whole_images(n, images, texts):
    x = torch.randn(texts + 1024 * images, 3584, dtype=torch.bfloat16)
    weights, biases = torch.randn(2, n, 3584, dtype=x.dtype) / 64, torch.randn(2, n, dtype=x.dtype)
    rows = torch.arange(texts).flip(0), torch.arange(texts, len(x))
    output = ops.mot_linear(x, *rows, *weights, *biases)
    for own, weight, bias in zip(rows, weights, biases):
        assert off(output[own], x[own].float() @ weight.float().T + bias) < 0.003


def changed_outputs(layer, tokens, width, *operands):
    """Of 400 calls, how many differ from the first on their input. Two inputs alternate, so that stale data shows."""
    inputs = torch.randn(2, tokens, width, dtype=torch.bfloat16)
    firsts = [layer(x, *operands) for x in inputs]
    return int(sum((layer(inputs[turn % 2], *operands) != firsts[turn % 2]).any() for turn in range(400)))


@pytest.mark.parametrize("images", [1, 2, 4, 16])
@pytest.mark.parametrize("n", [3584, 4608])
def test_mot_never_reads_a_stage_early(n, images):
    rows, weights = torch.arange(1026 * images), torch.randn(2, n, 3584, dtype=torch.bfloat16)
    is_text = (rows + 1) % 1026 < 2
    assert changed_outputs(ops.mot_linear, len(rows), 3584, rows[is_text], rows[~is_text], *weights) == 0


@pytest.mark.parametrize("tokens", [16, 256, 4096])
def test_linears_and_experts_never_read_a_stage_early(tokens):
    weight, scales, _ = quantised((4608, 7168), "block")
    assert changed_outputs(ops.block_fp8_linear, tokens, 7168, weight, scales) == 0

    (gate_up, up_scales, exact_up), (down, down_scales, exact_down) = (
        quantised(shape, "block") for shape in ((128, 1536, 2048), (128, 2048, 768))
    )
    weights, ids = torch.rand(tokens, 128).topk(8)
    for stored in ((gate_up, down, up_scales, down_scales), (exact_up.bfloat16(), exact_down.bfloat16())):
        assert changed_outputs(ops.experts, tokens, 2048, ids.int(), weights, *stored) == 0


@pytest.mark.parametrize("tokens", [8, 64, 1024, 4096])
@pytest.mark.parametrize("favoured", [range(8), range(56, 66), range(64), range(60, 128)])
def test_the_down_product_never_starts_on_an_unfinished_expert(favoured, tokens):
    (gate_up, up_scales, exact_up), (down, down_scales, exact_down) = (
        quantised(shape, "block") for shape in ((128, 1536, 2048), (128, 2048, 768))
    )
    liking = torch.rand(tokens, 128)
    liking[:, favoured] += 0.5
    (weights, ids), x = liking.topk(8), torch.randn(tokens, 2048, dtype=torch.bfloat16)
    right = plain_experts(x, ids, weights, exact_up, exact_down, 0)
    for stored in ((gate_up, down, up_scales, down_scales), (exact_up.bfloat16(), exact_down.bfloat16())):
        assert changed_outputs(ops.experts, tokens, 2048, ids.int(), weights, *stored) == 0
        assert off(ops.experts(x, ids.int(), weights, *stored), right) < (0.06 if len(stored) == 4 else 0.01)


@pytest.mark.parametrize("tokens", [16, 256])
def test_4_bit_experts_never_read_a_stage_early(tokens):
    def stored(n, k):
        return ops.Stored(torch.randint(256, (128, n, k // 2)).byte(), torch.full((128, n, k // 32), 120).byte())

    *packed, packing = ops.pack_experts(stored(1536, 2048), stored(2048, 768), torch.bfloat16)
    (weights, ids), layer = torch.rand(tokens, 128).topk(8), functools.partial(ops.experts, packing=packing)
    assert changed_outputs(layer, tokens, 2048, ids.int(), weights, *packed) == 0


def test_in_a_graph_compiled_on_a_side_stream_and_on_a_new_thread():
    (weight, scales, _), x = quantised((576, 1024), "block"), torch.randn(16, 1024, dtype=torch.bfloat16)

    def layer(x):
        return ops.block_fp8_linear(2 * x, weight, scales) + 1

    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = layer(x)
        with pytest.raises(ops.Error, match="before capturing"):
            ops.block_fp8_linear(x, weight[:128], scales[:1])
    x.normal_()
    graph.replay()
    assert replayed.equal(layer(x))

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    assert all(compiled(x[:tokens]).equal(layer(x[:tokens])) for tokens in (16, 5))

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late = layer(x.clone())
    torch.cuda.synchronize()
    assert late.equal(replayed)

    outputs = []
    thread = threading.Thread(target=lambda: outputs.append(ops.block_fp8_linear(x, weight, scales)))
    thread.start()
    thread.join()
    assert outputs[0].equal(ops.block_fp8_linear(x, weight, scales))


def test_calls_that_wait_in_the_queue_keep_their_own_arguments():
    weight, scales, _ = quantised((576, 1024), "block")
    inputs = [torch.randn(3 + turn % 2, 1024, dtype=torch.bfloat16) for turn in range(40)]
    right = [ops.block_fp8_linear(x, weight, scales).cpu() for x in inputs]
    torch.cuda._sleep(50_000_000)
    queued = [ops.block_fp8_linear(x, weight, scales) for x in inputs]
    assert all(own.cpu().equal(each) for own, each in zip(queued, right))


def test_a_wrong_tensor_is_refused_with_the_reason():
    (weight, scales, _), x = quantised((576, 1024), "block"), torch.randn(16, 1024, dtype=torch.bfloat16)
    for arguments, words in [
        ((x.float(), weight, scales), "bfloat16 or torch.float16"),
        ((x[:, :512], weight, scales), r"\[\.\.\., 1024\]"),
        ((x[::2], weight, scales), "x must be contiguous"),
        ((x.view(-1)[1:1025], weight, scales), "multiple of 16"),
        ((x, weight.cpu(), scales), "weight is on cpu"),
        ((x, weight.bfloat16(), scales), "weight must be torch.float8_e4m3fn"),
        ((x, weight, scales.T), r"scales must be torch.float32 of \[5, 8\]"),
        ((x.to(FP8), weight, scales, torch.ones(8, 16)), r"x_scales must be torch.float32 of \[16, 8\]"),
    ]:
        with pytest.raises(ops.Error, match=words):
            torch.ops.tiletune.block_fp8_linear(*arguments)
