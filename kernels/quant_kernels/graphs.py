"""CUDA graphs, which launch a whole sequence of kernels at the cost of one."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, because cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(device)


def captured(work: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
    """`work` as one CUDA graph, for arguments like `example`. On a CPU it is `work` itself.

    `work` is first run on `example`, to compile and tune its kernels. It must not wait for the GPU.
    """
    if not example.is_cuda:
        return work
    argument, graph, stream = example.clone(), torch.cuda.CUDAGraph(), _stream(example.device)
    with torch.cuda.device(example.device):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work(argument)
        # Other threads, such as NCCL's watchdog, may go on using CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            result = work(argument)
        torch.cuda.current_stream().wait_stream(stream)

    def replay(x: Tensor, _held: object = work) -> Tensor:  # the graph knows only addresses
        argument.copy_(x)
        graph.replay()
        return result.clone()

    return replay
