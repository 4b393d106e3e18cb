"""The stand-in on a CUDA stream."""

import pytest
import torch
from conftest import EXPERTS, HIDDEN, TOP_K, WIDTH, batch, weights
from tiletune import kt


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_stream_and_a_captured_graph_give_the_cpus_bits():
    wrapper = kt.KTMoEWrapper(0, EXPERTS, TOP_K, HIDDEN, WIDTH, cpuinfer_threads=2)
    wrapper.load_weights_from_tensors(*weights(), torch.arange(EXPERTS))
    places, graph = [tensor.cuda() for tensor in batch()], torch.cuda.CUDAGraph()
    eager = wrapper.forward(*places, torch.cuda.current_stream().cuda_stream).cpu()
    assert torch.equal(eager, wrapper.forward(*(place.cpu() for place in places), 0))
    with torch.cuda.graph(graph):
        output = wrapper.forward(*places, torch.cuda.current_stream().cuda_stream)
    for _ in range(3):
        inputs = batch()
        for place, tensor in zip(places, inputs):
            place.copy_(tensor)
        graph.replay()
        assert torch.equal(output.cpu(), wrapper.forward(*inputs, 0))
