"""CUDA graphs, which replay the hundreds of small kernels of a step with a single launch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from topk.core.adapter import ModelAdapter
from topk.core.batching import is_tuned
from topk.core.counting import count_gradients, record_gradients, track_gradients

Function = Callable[..., Sequence[Tensor]]

WARMUP_CALLS = 2  # Eager calls before a capture. The first one looks for synchronization.


class SynchronizationDetector(TorchDispatchMode):
    """Lists the operators that wait for `device`, or whose output shape depends on the data."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.operators: list[str] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        output, aten = func(*args, **kwargs or {}), torch.ops.aten
        tensors = [value for value in (*args, output) if isinstance(value, Tensor)]
        if func in (aten._to_copy.default, aten.copy_.default):
            waits = any(tensor.device.type != self._device.type for tensor in tensors)
        elif func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            indices = [index for index in args[1] if index is not None]
            waits = any(i.dtype == torch.bool or i.device != args[0].device for i in indices)
        else:
            tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
            waits = func is aten.lift_fresh.default or not tags.isdisjoint(func.tags)
        if waits:
            self.operators.append(str(func))
        return output


class _Graph:
    """`function`, captured on copies of `inputs`. A call may pass fewer rows of each."""

    def __init__(self, function: Function, inputs: Sequence[Tensor], stream: Any) -> None:
        self._graph, self.inputs = torch.cuda.CUDAGraph(), [t.detach().clone() for t in inputs]
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream), count_gradients(isolated=True) as counter:
            function(*self.inputs)  # Allocates the workspaces of this stream.
            stream.synchronize()
            counter.count = 0
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._outputs = function(*self.inputs)
            finally:
                self._graph.capture_end()
        self._gradient_count = counter.count
        self._positions = {id(tensor): index for index, tensor in enumerate(self.inputs)}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        size, count = self.inputs[0].shape[:1], inputs[0].shape[:1]
        rows = ... if size == count else slice(count[0])
        torch._foreach_copy_([t[rows] for t in self.inputs], [t.detach() for t in inputs])
        self._graph.replay()
        record_gradients(self._gradient_count * count.numel() // size.numel())
        return [
            inputs[self._positions[id(t)]] if id(t) in self._positions else t[rows].clone()
            for t in self._outputs
        ]


class _CapturedFunction:
    def __init__(self, function: Function, by_rows: bool) -> None:
        self._function, self._by_rows = function, by_rows
        self._graph: _Graph | None = None
        self._shapes: list = []
        self._call_count, self._is_capturable = 0, True

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        device = inputs[0].device
        if device.type != "cuda" or not is_tuned(device) or not self._is_capturable:
            return self._function(*inputs)
        shapes = [tensor.shape[self._by_rows :] for tensor in inputs]
        is_larger = self._by_rows and self._graph and len(inputs[0]) > len(self._graph.inputs[0])
        if shapes != self._shapes or is_larger:
            self._graph, self._shapes, self._call_count = None, shapes, 0
        self._call_count += 1
        if self._call_count == 1:
            with SynchronizationDetector(device) as detector:
                outputs = self._function(*inputs)
            self._is_capturable = not detector.operators
            return outputs
        if self._call_count <= WARMUP_CALLS:
            return self._function(*inputs)
        self._graph = self._graph or _Graph(self._function, inputs, torch.cuda.Stream(device))
        return self._graph(*inputs)


def capture_function(function: Function, by_rows: bool = False) -> Function:
    """Return `function`, replayed as a CUDA graph while its arguments keep their shapes.

    It must map tensors to a sequence of tensors, leave its arguments unchanged, and have no other
    effect. Off the tuned CUDA path, or if it synchronizes with the host, it is called as usual.
    With `by_rows`, row i of each output depends only on row i of the inputs, so smaller
    batches share the graph.
    """
    return _CapturedFunction(function, by_rows)


class _CapturedModel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, graphs: list) -> Tensor:
        ctx.images, ctx.graphs = images.detach(), graphs
        graphs[2] = ctx.images
        return graphs[0](images)[0]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        if ctx.graphs[2] is not ctx.images:  # A later forward pass replaced the activations.
            ctx.graphs[0](ctx.images)
            ctx.graphs[2] = ctx.images
        return ctx.graphs[1](weights)[0], None


def capture_model(adapter: ModelAdapter, images: Tensor) -> Callable[[Tensor], Tensor]:
    """Return `adapter` with its passes replayed as CUDA graphs, for batches up to `images`.

    It gives code that cannot be captured whole, such as another library's attack, the same model
    cost as this library's attacks have. The model must not synchronize with the host.
    """
    if adapter.device.type != "cuda" or not is_tuned(adapter.device) or adapter.is_stochastic:
        return adapter
    stream, backward_passes = torch.cuda.Stream(adapter.device), []

    def forward(points: Tensor) -> list[Tensor]:
        logits, backpropagate = adapter.linearize(points)
        backward_passes.append(backpropagate)
        return [logits]

    forward_graph = _Graph(forward, [images], stream)
    backpropagate = backward_passes[-1]
    backward_graph = _Graph(
        lambda weights: [backpropagate(weights, retain_graph=True)], forward_graph(images), stream
    )
    # The third entry is the last input. The fourth keeps the saved activations allocated.
    graphs = [forward_graph, backward_graph, None, backpropagate]

    def call_model(points: Tensor) -> Tensor:
        if points.shape[1:] != images.shape[1:] or len(points) > len(images):
            return adapter(points)
        return _CapturedModel.apply(track_gradients(points), graphs)

    return call_model
