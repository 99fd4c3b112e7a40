"""Records from PyTorch the transformer ops and the narrow dtypes, in the format of ops.jsonl.

A float result is PyTorch's in float64, rounded once. Its kernel for the dtype itself must agree with that."""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float16, float32, float64, int8, int32, int64

from tensor_json import Json, compact, encode_tensor

HALVES = (float16, bfloat16)
INF = math.inf


@dataclass
class Case:
    op: str
    run: Callable[..., Tensor | tuple[Tensor, ...]]
    inputs: list[Tensor]
    attrs: Json = field(default_factory=dict)
    grad: bool = True
    # Whether to compute in float64. A cast must see its own dtypes.
    widens: bool = True


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(x: Tensor | None) -> Json | None:
    if x is None:
        return None
    return encode_tensor((x.float() if x.dtype in HALVES else x).detach().numpy()) | {"dtype": name_of(x.dtype)}


def values(dtype: torch.dtype, *shape: int, low: float = -2, high: float = 2) -> Tensor:
    if dtype == int8:
        return torch.randint(-128, 128, shape, dtype=dtype)
    return (torch.rand(shape, dtype=float64) * (high - low) + low).to(dtype)


def distinct(dtype: torch.dtype, *shape: int) -> Tensor:
    count = math.prod(shape)
    return ((torch.randperm(count) - count // 2) * (3 if dtype == int8 else 0.125)).reshape(shape).to(dtype)


def i32(value: Any) -> Tensor:
    return torch.tensor(value, dtype=int32)


def activations() -> Iterator[Case]:
    for dtype in (float32, float64, *HALVES):
        x = torch.cat([values(dtype, 9, low=-5, high=5), torch.tensor([0, 1e-3, -12, 300, -300], dtype=dtype)])
        yield Case("Gelu", F.gelu, [x])
        yield Case("Gelu", lambda x: F.gelu(x, approximate="tanh"), [x], {"approximate": True})
        yield Case("Silu", F.silu, [x])


def norms() -> Iterator[Case]:
    # The squares of the last rows overflow float16.
    for dtype, shape, epsilon, size in (
        (float32, (2, 3, 7), 1e-5, 2),
        (float32, (19,), 0.5, 2),
        (float64, (3, 4), 1e-5, 2),
        (bfloat16, (3, 9), 1e-5, 2),
        (float16, (3, 9), 1e-5, 1000),
    ):
        x, scale, bias = values(dtype, *shape, low=-size, high=size), *values(dtype, 2, shape[-1])
        attrs = {"epsilon": epsilon}
        yield Case("LayerNorm", lambda x, g, b: F.layer_norm(x, g.shape, g, b, epsilon), [x, scale, bias], attrs)
        yield Case("RmsNorm", lambda x, g: F.rms_norm(x, g.shape, g, epsilon), [x, scale], attrs)


def attention() -> Iterator[Case]:
    def call(dtype: torch.dtype, heads: tuple[int, int], queries: int, keys: int, causal: bool, *mask: Tensor) -> Case:
        def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
            is_plain = causal and mask is None and queries == keys
            if mask is not None and mask.dtype != torch.bool:
                mask = mask.to(q.dtype)
            if causal and not is_plain:
                # PyTorch's own flag lines up the first query with the first key.
                seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
                mask = seen if mask is None else mask & seen if mask.dtype == torch.bool else mask.where(seen, -INF)
            return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_plain, scale=0.4, enable_gqa=True)

        shapes = [(2, heads[0], queries, 3), (2, heads[1], keys, 3), (2, heads[1], keys, 2)]
        inputs = [values(dtype, *shape, low=-1, high=1) for shape in shapes]
        return Case("Attention", run, [*inputs, *mask], {"scale": 0.4, "causal": causal})

    blind = torch.tensor([[True, False, True, True], [False] * 4, [False, False, False, True]])
    for dtype in (float32, float64, *HALVES):
        yield call(dtype, (2, 2), 3, 3, True)
        yield call(dtype, (4, 2), 3, 4, False, values(dtype, 4, 3, 4).where(blind, -INF))
    yield call(float32, (1, 1), 2, 5, False)
    yield call(float32, (3, 1), 2, 5, True)
    yield call(float32, (2, 2), 1, 4, True)
    yield call(float32, (2, 1), 4, 2, True)
    yield call(float32, (2, 2), 3, 4, False, blind)
    yield call(float32, (2, 1), 3, 4, True, blind[1:].reshape(2, 1, 1, 4))
    yield call(float32, (2, 2), 3, 4, True, values(float32, 2, 1, 3, 4))
    yield call(bfloat16, (2, 2), 3, 4, True, blind)


def losses() -> Iterator[Case]:
    def sparse(logits: Tensor, labels: Tensor) -> Tensor:
        rows = F.cross_entropy(logits.reshape(-1, 5), labels.long().flatten(), reduction="none", ignore_index=-100)
        return rows.reshape(labels.shape)

    def dense(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.movedim(-1, 1), labels.movedim(-1, 1), reduction="none")

    for dtype in (float32, float64, *HALVES):
        logits, labels = values(dtype, 2, 3, 5), torch.tensor([[4, -100, 0], [1, 1, -100]])
        yield Case("CrossEntropy", dense, [logits, values(dtype, 2, 3, 5).softmax(-1)])
        masked = logits.index_fill(2, torch.tensor(2), -INF)
        labels = labels if dtype == float64 else labels.int()
        yield Case("SparseCrossEntropy", sparse, [masked, labels], {"ignored_labels": [-100]})
    yield Case("SparseCrossEntropy", sparse, [values(float32, 5), i32(3)])


def triangles() -> Iterator[Case]:
    for dtype, diagonal in ((float32, 0), (float32, -1), (bfloat16, 2), (int8, -9), (float16, 9)):
        for upper, run in ((False, torch.tril), (True, torch.triu)):
            attrs = {"upper": upper, "diagonal": diagonal}
            yield Case("Trilu", lambda x: run(x, diagonal), [values(dtype, 2, 3, 4)], attrs)


def convolutions() -> Iterator[Case]:
    def call(op: str, dtype: torch.dtype, channels: int, depth: int, filters: int, stride=1, pad=0, dilation=1) -> Case:
        def run(x: Tensor, w: Tensor) -> Tensor:
            y = F.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), None, stride, pad, dilation, channels // depth)
            return y.permute(0, 2, 3, 1)

        attrs = {"strides": [1, stride, stride, 1], "dilations": [1, dilation, dilation, 1], "padding": "VALID"}
        if pad:
            attrs |= {"padding": "EXPLICIT", "explicit_paddings": [0, 0, pad, pad, pad, pad, 0, 0]}
        return Case(op, run, [values(dtype, 1, 3, 4, channels), values(dtype, 2, 2, depth, filters, high=1)], attrs)

    yield call("GroupedConv2D", float32, 4, 2, 6)
    yield call("GroupedConv2D", float32, 6, 2, 3, stride=2, pad=1)
    yield call("GroupedConv2D", float32, 3, 1, 6, dilation=2)
    yield call("GroupedConv2D", float64, 4, 2, 2)
    for dtype in HALVES:
        yield call("GroupedConv2D", dtype, 4, 2, 4)
        yield call("Conv2D", dtype, 3, 3, 2, pad=1)


ANYWHERE = "Neg Abs Sign Square Relu Exp Expm1 Sin Cos Erf Tanh Sigmoid Floor Ceil Round Asinh Atan Sinh"
POSITIVE = "Sqrt Rsqrt Reciprocal Log Log1p"
BINARY = {
    "AddV2": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Less": torch.lt,
    "GreaterEqual": torch.ge,
    "Equal": torch.eq,
}


def any_narrow(dtype: torch.dtype) -> Iterator[Case]:
    """What int8 and the 16-bit floats have in common."""
    x, column, axis = distinct(dtype, 3, 7), values(dtype, 3, 1), i32(1)
    own = {"dtype": dtype} if dtype == int8 else {}
    for op, run in BINARY.items():
        yield Case(op, run, [values(dtype, 3, 7), column], grad=op[:2] not in ("Le", "Gr", "Eq"))
    yield Case("Sum", lambda x, _: x.sum(1, **own), [x, axis])
    yield Case("Prod", lambda x, _: x.prod(0, **own), [x, i32(0)])
    yield Case("Cumsum", lambda x, _: x.cumsum(1, **own), [x, axis])
    yield Case("Max", lambda x, _: x.amax(1), [x, axis])
    yield Case("Min", lambda x, _: x.amin(1), [x, axis])
    yield Case("ArgMax", lambda x, _: x.argmax(1).int(), [x, axis], {"output_type": "int32"}, grad=False)
    yield Case("TopKV2", lambda x, _: (x.topk(3).values, x.topk(3).indices.int()), [x, i32(3)])
    yield Case("MatMul", lambda a, b: a @ b.T, [values(dtype, 3, 9), values(dtype, 2, 9)], {"transpose_b": True})
    yield Case("BatchMatMulV2", torch.matmul, [values(dtype, 2, 2, 5), values(dtype, 2, 5, 3)])
    yield Case("Transpose", lambda x, _: x.T, [x, i32([1, 0])])
    yield Case("Slice", lambda x, *_: x[1:, 1:4], [x, i32([1, 1]), i32([2, 3])])
    yield Case("ConcatV2", lambda a, b, _: torch.cat([a, b], 1), [x, column, axis])
    yield Case("Pad", lambda x, _: F.pad(x, (1, 2)), [x, i32([[0, 0], [1, 2]])])
    yield Case("Tile", lambda x, _: x.tile(1, 3), [column, i32([1, 3])])
    yield Case("GatherV2", lambda x, i, _: x[:, i], [x, i32([6, 0, 6]), axis])
    yield Case("SelectV2", torch.where, [values(float32, 7) > 0, x, column])
    ids = i32([1, 0, 1])
    yield Case("UnsortedSegmentSum", lambda x, i, _: x.new_zeros(2, 7).index_add(0, i, x), [x, ids, i32(2)])
    for other in (float32, float64, int32, int64, torch.bool, int8, *HALVES):
        yield Case("Cast", lambda x: x.to(other), [x * 9], {"DstT": name_of(other)}, False, False)
        if other not in (torch.bool, int8, *HALVES):
            wide = values(other, 9, low=-100, high=100) * (1 if dtype == int8 and other.is_floating_point else 777)
            yield Case("Cast", lambda x: x.to(dtype), [wide], {"DstT": name_of(dtype)}, False, False)


def halves() -> Iterator[Case]:
    for dtype in HALVES:
        yield from any_narrow(dtype)
        x, positive = distinct(dtype, 3, 7) + 0.03, values(dtype, 3, 7, low=0.5, high=4)
        for op in ANYWHERE.split() + POSITIVE.split():
            given = positive if op in POSITIVE.split() else x
            yield Case(op, getattr(torch, op.lower()), [given[0]], grad=op not in ("Floor", "Ceil", "Round"))
        for op, run in (("Softplus", F.softplus), ("Elu", F.elu)):
            yield Case(op, run, [x[0]])
        yield Case("Softmax", lambda x: x.softmax(-1), [x])
        yield Case("LogSoftmax", lambda x: x.log_softmax(-1), [x])
        yield Case("RealDiv", torch.div, [x, positive])
        yield Case("Pow", torch.pow, [positive, x])
        yield Case("Mean", lambda x, _: x.mean(1), [x, i32(1)])
        # A running sum of this dtype would stop growing, or overflow.
        yield Case("Sum", lambda x, _: x.sum(), [torch.tensor([2048] + [1] * 40, dtype=dtype), i32(0)])
        yield Case("Mean", lambda x, _: x.mean(), [torch.full((5,), 60000, dtype=dtype), i32(0)])
        window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
        for op, pool in (("MaxPool", F.max_pool2d), ("AvgPool", F.avg_pool2d)):
            image = distinct(dtype, 1, 2, 4, 3)
            yield Case(op, lambda x: pool(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1), [image], window)


def bytes_() -> Iterator[Case]:
    yield from any_narrow(int8)
    x, y = torch.tensor([[-128, 127, -1, 0, 100, -77], [3, -7, 5, 2, -128, 127]], dtype=int8)
    for op in ("Neg", "Abs", "Sign", "Square", "Relu"):
        yield Case(op, getattr(torch, op.lower()), [x])
    yield Case("RealDiv", lambda x, y: x.div(y, rounding_mode="trunc"), [x, y])
    yield Case("FloorDiv", torch.floor_divide, [x, y])
    yield Case("FloorMod", torch.remainder, [x, y])
    yield Case("Pow", torch.pow, [x, torch.tensor([2, 2, 7, 0, 3, 5], dtype=int8)])


def evaluate(case: Case, widens: bool) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    inputs = [
        (x.double() if widens else x).clone().requires_grad_() if x.is_floating_point() else x for x in case.inputs
    ]
    outputs = case.run(*inputs)
    return inputs, outputs if isinstance(outputs, tuple) else (outputs,)


def record(case: Case) -> Json:
    inputs, exact = evaluate(case, case.widens)
    native = evaluate(case, False)[1]
    outputs = [y.to(own.dtype) for y, own in zip(exact, native)]
    for y, own in zip(outputs, native):
        tolerance = 16 * torch.finfo(y.dtype).eps if y.is_floating_point() else 0
        torch.testing.assert_close(own, y, rtol=tolerance, atol=tolerance, msg=lambda text: f"{case.op}: {text}")
    line = {"op": case.op, "attrs": case.attrs, "inputs": [encode(x) for x in case.inputs]}
    line["outputs"] = [encode(y) for y in outputs]
    if case.grad and outputs[0].is_floating_point():
        upstream = values(outputs[0].dtype, *outputs[0].shape, low=-1, high=1)
        exact[0].backward(upstream.double())
        gradients = [x.grad.to(given.dtype) if x.requires_grad else None for x, given in zip(inputs, case.inputs)]
        seeds = [encode(upstream)] + [None] * (len(outputs) - 1)
        line["grad"] = {"upstream": seeds, "inputs": [encode(x) for x in gradients]}
    return line


GROUPS = (activations, norms, attention, losses, triangles, convolutions, halves, bytes_)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    # Each case is recorded before the next is made, since its function may use a loop's variables.
    lines = [record(case) for group in GROUPS for case in group()]
    args.out.write_text("".join(compact({"id": f"{x['op']}/torch{i}"} | x) + "\n" for i, x in enumerate(lines)))


if __name__ == "__main__":
    main()
