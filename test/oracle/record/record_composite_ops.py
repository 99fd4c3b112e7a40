"""Records calls of the composite ops, with their edge values and refusals. The format is that of
ops.jsonl, with no cross-checks."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from op_cases import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    INF,
    NAN,
    RELATIVE_ONLY,
    STRING,
    U8,
    Case,
    Draw,
    array,
    case,
    i32,
    refused,
)
from record_ops import Call, differentiate, encode_all
from tensor_json import Json, compact

Calls = Iterator[tuple[str, Case]]

DOMAINS = {
    **dict.fromkeys(["Sinh", "Cosh", "Asinh", "Atan", "Selu"], (-3, 3)),
    **dict.fromkeys(["Asin", "Acos", "Atanh", "Tan"], (-0.9, 0.9)),
    "Acosh": (1.1, 9),
}
SIZES = [0, 1e-20, 1e-4, 0.5, 1, 1.5, 30, 89, 90, 3e9, 3e38, INF]


def elementwise(d: Draw) -> Calls:
    for op, domain in DOMAINS.items():
        for dtype in (F32, F64):
            yield op, case(d.values((2, d.ragged(5, 9)), dtype, *domain))
        sizes = SIZES[:5] + [INF] if op == "Tan" else SIZES
        # TensorFlow's Selu computes exp(x) - 1, which loses a small x.
        atol = None if op == "Selu" else RELATIVE_ONLY
        yield op, case(array([*sizes, *np.negative(array(sizes)), NAN]), atol=atol)
    for op in ("Sinh", "Cosh"):
        yield op, case(array([709.9, -710.4, 711], F64), grad=False)
    for dtype in (F32, F64):
        yield "Atan2", case(d.values((3, 1), dtype), d.values((2, 1, 4), dtype))
    edges = array([0, -0.0, 1, -1, 1e30, INF, -INF, NAN])
    yield "Atan2", case(edges[:, None], edges, atol=RELATIVE_ONLY)


def einsum(d: Draw) -> Calls:
    def call(equation: str, *shapes: tuple[int, ...], dtype: str = F32) -> Case:
        return case(*(d.values(shape, dtype) for shape in shapes), equation=equation)

    for given in (
        call("bij,kj->bki", (2, 3, 4), (5, 4)),
        call("ab,cd->ca", (2, 3), (4, 2), dtype=F64),
        call("...ij,...jk->...ik", (2, 1, 2, 3), (3, 3, 2)),
        call("i...,...->...i", (2, 3), (2, 1)),
        call("iji,j->i", (3, 2, 3), (2,)),
        call("iii->", (2, 2, 2)),
        call("abc->ca", (2, 3, 4), dtype=I32),
        call(",i->i", (), (3,)),
        call("ij,jk->ik", (2, 0), (0, 3)),
        call("ij,jk->ik", (0, 2), (2, 3)),
    ):
        yield "Einsum", given
    for given in (
        call("ij,jk->ik", (2, 3), (4, 2)),
        call("bi,bi->b", (1, 3), (2, 3)),
        call("...i,...i->...", (2, 3), (4, 3)),
        call("...i->i", (2, 3)),
        call("ii->i", (2, 3)),
        call("ij->i", (2,)),
        call("ij,jk", (2, 2), (2, 2)),
    ):
        yield "Einsum", refused(*given.inputs, **given.attrs)


def scatters(d: Draw) -> Calls:
    def all_three(shape: tuple[int, ...], indices: np.ndarray, dtype: str = F32, **attrs: str) -> Calls:
        x = d.values(shape, dtype)
        updates = d.values((*indices.shape[:-1], *shape[indices.shape[-1] :]), dtype)
        # TensorFlow's gradients take no notice of the policy, nor of an update that a later one overwrites.
        is_distinct = len(np.unique(indices, axis=0)) == len(indices)
        yield "GatherNd", case(x, indices, grad=not attrs, **attrs)
        if dtype != STRING:
            yield "ScatterNd", case(indices, updates, array(shape, indices.dtype.name), grad=not attrs, **attrs)
        yield "TensorScatterUpdate", case(x, indices, updates, grad=is_distinct and not attrs, **attrs)

    yield from all_three((3, 4, 2), i32([[[2, 3], [0, 1]], [[1, 0], [2, 2]]]))
    yield from all_three((4, 2), array([[3], [0], [3], [3], [1]], I64), F64)
    for dtype in (I32, BOOL, STRING):
        yield from all_three((2, 3), i32([[1, 2], [0, 0], [1, 2]]), dtype)
    yield from all_three((2, 3), np.zeros((0, 1), I32))
    yield "GatherNd", case(d.values((2, 3)), i32([1, 2]), grad=False)
    yield "GatherNd", case(d.values((2, 3)), np.zeros((2, 0), I32), grad=False)
    yield "GatherNd", refused(d.values((3,)), i32([[1, 1]]))
    yield "GatherNd", refused(d.values((0, 3)), i32([[0]]))
    yield "ScatterNd", refused(i32([[0], [1]]), d.values((3, 2)), i32([2, 3]))
    yield "TensorScatterUpdate", refused(d.values((2, 3)), i32([[0], [1]]), d.values((3, 2)))
    # The second coordinates would pass for places in other rows.
    for bad in ([0, 3], [1, -1], [2**30, 0]):
        indices = i32([[1, 1], bad, [0, 2]])
        yield from all_three((2, 3), indices, bad_indices_policy="IGNORE")
        for op, given in all_three((2, 3), indices):
            yield op, refused(*given.inputs)


def running(d: Draw) -> Calls:
    for exclusive in (False, True):
        for reverse in (False, True):
            x = d.values((2, 5, 2), d.pick([F32, F64]))
            yield "Cumprod", case(x, d.index(d.pick([1, -2])), exclusive=exclusive, reverse=reverse)
    for dtype in (I32, I64, U8):
        yield "Cumprod", case(d.values((2, 9), dtype), i32(1))
    yield "Cumprod", case(array([[2, 0, 3, INF], [-1, INF, -2, NAN], [3, -0.0, 5, -1]]), i32(1))
    yield "Cumprod", case(d.values((2, 0)), i32(1), grad=False, exclusive=True)
    yield "Cumprod", refused(d.values((2, 3)), i32(2))

    ids = i32([[1, 1, 4, 0], [2, 3, 2, 2]])
    for x in (ids, ids[0].astype(I64)):
        size = array(3, x.dtype.name)
        yield "DenseBincount", case(x, size, d.values(x.shape), grad=False)
        yield "DenseBincount", case(x, size, i32([]))
        yield "DenseBincount", case(x, size, array([]), grad=False, binary_output=True)
        yield "DenseBincount", refused(x - 1, size, i32([]))
    yield "DenseBincount", case(ids, i32(0), i32([]))
    yield "DenseBincount", refused(ids[0], i32(3), d.values((3,)))


def blocks(d: Draw) -> Calls:
    for mode, most in (("REFLECT", 2), ("SYMMETRIC", 3)):
        yield "MirrorPad", case(d.values((3, 2, 3)), d.index([[most, 1], [0, 0], [0, most]]), mode=mode)
        yield "MirrorPad", case(d.values((3,), I32), i32([[1, 2]]), mode=mode)
        yield "MirrorPad", refused(d.values((3,)), i32([[most + 1, 0]]), mode=mode)
    yield "MirrorPad", refused(d.values((3,)), i32([[-1, 0]]), mode="REFLECT")
    for batch, dtype in ((2, F32), (1, I32), (0, F32)):
        yield "DepthToSpace", case(d.values((batch, 1, 2, 8), dtype), block_size=2)
        yield "SpaceToDepth", case(d.values((batch, 3, 6, 2), dtype), block_size=3)
        yield "SpaceToBatchND", case(d.values((batch, 3, 4, 2), dtype), d.index([2, 3]), d.index([[1, 0], [0, 2]]))
        yield "BatchToSpaceND", case(d.values((6 * batch, 2, 1, 2), dtype), d.index([2, 3]), d.index([[1, 0], [0, 2]]))
    yield "DepthToSpace", refused(d.values((1, 1, 1, 6)), block_size=2)
    yield "SpaceToDepth", refused(d.values((1, 2, 3, 1)), block_size=2)
    yield "SpaceToBatchND", refused(d.values((1, 3)), i32([2]), i32([[0, 0]]))
    yield "BatchToSpaceND", refused(d.values((3, 2)), i32([2]), i32([[0, 0]]))
    yield "BatchToSpaceND", refused(d.values((2, 2)), i32([2]), i32([[3, 2]]))


def layers(d: Draw) -> Calls:
    yield "LRN", case(d.values((1, 2, 2, 3)))
    yield "LRN", case(d.values((2, 1, 2, 7)), depth_radius=2, bias=2.0, alpha=0.25, beta=0.75)
    yield "LRN", case(d.values((1, 1, 2, 3)), depth_radius=0, beta=1.0)
    yield "LRN", refused(d.values((2, 3)))
    for padding, dtype in (("SAME", F32), ("VALID", F64)):
        for steps in ([1, 1, 1], [2, 1, 3], [3, 2, 1]):
            window = {"strides": [1, *steps, 1], "padding": padding}
            kernel = d.values((2, 3, 2, 2, 2), dtype, -0.5, 0.5)
            yield "Conv3D", case(d.values((1, 4, 3, 3, 2), dtype), kernel, **window)
            for op in ("MaxPool3D", "AvgPool3D"):
                yield op, case(d.distinct((2, 4, 3, 3, 1)), ksize=[1, 3, 2, 2, 1], **window)
    yield "Conv3D", refused(d.values((1, 2, 2, 2, 3)), d.values((1, 1, 1, 2, 1)), strides=[1] * 5, padding="SAME")


GROUPS = (elementwise, einsum, scatters, running, blocks, layers)


def composite_ops() -> set[str]:
    return {op for group in GROUPS for op, _ in group(Draw(0, ""))}


def record(op: str, given: Case, d: Draw) -> Json:
    call = Call(op, [np.asarray(x) for x in given.inputs], given.attrs)
    line: Json = {"op": op, "attrs": call.attrs, "inputs": encode_all(call.inputs)}
    try:
        outputs = call.outputs()
    except tf.errors.InvalidArgumentError:
        if not given.refused:
            raise
        return line | {"error": "INVALID_ARGUMENT"}
    if given.refused:
        raise ValueError(f"{op} accepted a call that should be refused: {given}")
    line["outputs"] = encode_all(outputs)
    if found := given.grad and differentiate(call, outputs, d):
        line["grad"] = {"upstream": encode_all(found[0]), "inputs": encode_all(found[1])}
    return line if given.atol is None else line | {"atol": given.atol}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")

    lines: list[str] = []
    for group in GROUPS:
        d = Draw(args.seed, group.__name__)
        for op, given in group(d):
            lines.append(compact({"id": f"{op}/composite{len(lines)}"} | record(op, given, d)))
    args.out.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
