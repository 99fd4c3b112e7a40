"""Records calls that op_cases.py leaves out: backward ops, nearest-neighbour resizing, explicit
padding and batch norm in training. The format is that of ops.jsonl, with no cross-checks."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from op_cases import F32, F64, I32, Case, Draw, case, i32, random_strided_slice, window_plans, windows
from record_ops import Call, differentiate, encode_all
from tensor_json import Json, compact

Calls = Iterator[tuple[str, Case]]


def activations(d: Draw) -> Calls:
    for op in ("ReluGrad", "SigmoidGrad", "TanhGrad"):
        for dtype in (F32, F64):
            yield op, case(*d.values((2, d.ragged()), dtype))


def slices(d: Draw) -> Calls:
    for ellipsis in (False, True, False, True):
        x = d.values(d.shape(3))
        forward = random_strided_slice(d, x, ellipsis)
        entries = [entry.astype(I32) for entry in forward.inputs[1:]]
        [y] = Call("StridedSlice", [x, *entries], forward.attrs).outputs()
        yield "StridedSliceGrad", case(i32(x.shape), *entries, d.values(y.shape), **forward.attrs)


def sliding(d: Draw) -> Calls:
    for window, batch, channels, dtype in window_plans(d, windows(d, False, square_strides=True)):
        if batch == 0:
            continue
        x = d.distinct((batch, *window.image, channels), dtype)
        pool = {"ksize": [1, *window.size, 1], **window.attrs}
        [y] = Call("MaxPool", [x], pool).outputs()
        yield "MaxPoolGrad", case(x, y, d.values(y.shape, dtype), grad=False, **pool)
        yield "MaxPoolGradGrad", case(x, y, d.values(x.shape, dtype), grad=False, **pool)
        yield "AvgPoolGrad", case(i32(x.shape), d.values(y.shape, dtype), **pool)
        kernel = d.values((*window.size, channels, 2), dtype)
        dy = d.values((*y.shape[:3], channels * 2), dtype)
        yield "DepthwiseConv2dNativeBackpropInput", case(i32(x.shape), kernel, dy, **window.attrs)
        yield "DepthwiseConv2dNativeBackpropFilter", case(x, i32(kernel.shape), dy, **window.attrs)


def explicit_padding(d: Draw) -> Calls:
    for stride in (1, 2):
        amounts = [0, 0, *d.shuffled([0, 1, 1, 2]), 0, 0]
        attrs = {"strides": [1, stride, stride, 1], "padding": "EXPLICIT", "explicit_paddings": amounts}
        x = d.distinct((1, 4, 5, 2))
        yield "Conv2D", case(x, d.values((3, 2, 2, 3)), **attrs)
        yield "DepthwiseConv2dNative", case(x, d.values((3, 2, 2, 2)), **attrs)
        yield "MaxPool", case(x, ksize=[1, 3, 3, 1], **attrs)


def resizing(d: Draw) -> Calls:
    modes: list[Json] = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    for attrs in modes:
        for _ in range(5):
            source, target = ([d.between(1, 7), d.between(1, 7)] for _ in range(2))
            x, dy = d.values((1, *source, 2)), d.values((1, *target, 2))
            yield "ResizeNearestNeighbor", case(x, i32(target), **attrs)
            yield "ResizeNearestNeighborGrad", case(dy, i32(source), grad=False, **attrs)
            yield "ResizeBilinearGrad", case(dy, x, grad=False, **attrs)


def training(d: Draw) -> Calls:
    for channels in (1, 3, 5):
        statistics = [*d.values((3, channels)), d.values((channels,), F32, 0.2, 3)]
        yield "FusedBatchNormV3", case(d.values((2, 2, 3, channels)), *statistics, epsilon=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")

    lines: list[str] = []
    for generator in (activations, slices, sliding, explicit_padding, resizing, training):
        d = Draw(args.seed, generator.__name__)
        for op, given in generator(d):
            call = Call(op, [np.asarray(x) for x in given.inputs], given.attrs)
            outputs = call.outputs()
            line: Json = {"id": f"{op}/extra{len(lines)}", "op": op, "attrs": call.attrs}
            line |= {"inputs": encode_all(call.inputs), "outputs": encode_all(outputs)}
            if found := given.grad and differentiate(call, outputs, d):
                line["grad"] = {"upstream": encode_all(found[0]), "inputs": encode_all(found[1])}
            lines.append(compact(line))
    args.out.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
