"""A use of each op that the importer rewrites in terms of others."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tensor_json import Array

raw = tf.raw_ops


def rewritten_ops(x: tf.Tensor, values: Callable[..., Array]) -> dict[str, tf.Tensor]:
    """`x` has shape [2, 4, 4, 4]."""
    a, b, row, cube = x[0, 0], x[1, 1], x[0, 1, 2], x[:, 0, :3]
    small = x[:1, :, :3, :2]
    whole = tf.cast(a * 9, tf.int32)
    volume = tf.reshape(x, [1, 4, 4, 4, 2])
    norm = {"scale": values(2), "offset": values(2), "mean": values(2), "variance": np.abs(values(2))}
    first = {"data_format": "NCHW"}
    turned = tf.transpose(small, [0, 3, 1, 2])
    window = {"ksize": [1, 1, 2, 2], "strides": [1, 1, 2, 1], "padding": "SAME", **first}
    cubic = {"ksize": [1, 3, 2, 3, 1], "strides": [1, 2, 2, 1, 1]}
    unary = "Snapshot PreventGradient GuaranteeConst DeepCopy Inv Rint Selu Softsign Erfc Tan Sinh Cosh L2Loss"
    results = {name: getattr(raw, name)(**{first_argument(name): a}) for name in unary.split()}
    for name in ["Add", "Div", "TruncateDiv", "Mod", "TruncateMod", "MulNoNan", "Xdivy", "Xlogy"]:
        results[name] = getattr(raw, name)(x=tf.round(a), y=tf.abs(b) + 0.3)
    for name in ["Div", "TruncateDiv", "Mod", "TruncateMod"]:
        results[f"{name}_int"] = getattr(raw, name)(x=whole, y=[3, -4, 5, -2])
    for i, equation in enumerate(("bij,bkj->bki", "...ij,...kj->k...", "aij,bkl->ila", "bij->jb", "bij,bij->")):
        results[f"Einsum_{i}"] = raw.Einsum(inputs=[cube] * (1 + equation.count(",")), equation=equation)
    return results | {
        "Einsum_broadcast": raw.Einsum(inputs=[cube, x[:1, 0, :, :2]], equation="...ij,...jk->...ik"),
        "Einsum_diagonal": raw.Einsum(inputs=[x[0], row], equation="iji,j->i"),
        "Atanh": raw.Atanh(x=a / 2.5),
        "AccumulateNV2": raw.AccumulateNV2(inputs=[a, b, a], shape=[4, 4]),
        "EnsureShape": raw.EnsureShape(input=a, shape=[None, 4]),
        "CheckNumerics": raw.CheckNumerics(tensor=a, message="a"),
        "BatchMatMul": raw.BatchMatMul(x=cube, y=cube, adj_y=True),
        "BatchMatMulV3": raw.BatchMatMulV3(x=cube, y=a, Tout=tf.float32),
        "BiasAddV1": raw.BiasAddV1(value=a, bias=row),
        "Concat": raw.Concat(concat_dim=1, values=[a, b]),
        "Gather": raw.Gather(params=a, indices=[[3], [1]]),
        "GatherNd": raw.GatherNd(params=cube, indices=[[[1, 2]], [[0, 1]]]),
        "GatherNd_whole": raw.GatherNd(params=a, indices=tf.constant([2, 3], tf.int64)),
        "ScatterNd": raw.ScatterNd(indices=[[1, 2], [0, 0], [1, 2], [0, 1]], updates=a, shape=[2, 3, 4]),
        "TensorScatterAdd": raw.TensorScatterAdd(tensor=a, indices=[[2], [2]], updates=b[:2]),
        "Select": raw.Select(condition=a > 0, x=a, y=b),
        "Select_rows": raw.Select(condition=[True, False, False, True], x=a, y=b),
        "ShapeN": raw.ShapeN(input=[a, cube], out_type=tf.int64)[1],
        "BroadcastArgs": raw.BroadcastArgs(s0=[3, 1, 2], s1=[4, 1]),
        "InvertPermutation": raw.InvertPermutation(x=[2, 0, 3, 1]),
        "ListDiff": tf.stack(raw.ListDiff(x=[5, 1, 2, 7], y=[1, 7])),
        "MatrixBandPart": raw.MatrixBandPart(input=cube, num_lower=-1, num_upper=0),
        "MatrixBandPart_band": raw.MatrixBandPart(input=a, num_lower=1, num_upper=2),
        "MatrixDiag": raw.MatrixDiag(diagonal=a[:2, :3]),
        "MatrixDiagV3": tf.linalg.diag(row, num_rows=4, num_cols=5, padding_value=7),
        "MatrixDiagV3_eye": tf.eye(3, 2) * row[0],
        "MatrixDiagPart": raw.MatrixDiagPart(input=a),
        "MatrixDiagPartV3": tf.linalg.diag_part(cube),
        "Roll": tf.roll(cube, [-1, 6], [1, -1]),
        "ExtractImagePatches": tf.image.extract_patches(small, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
        "MirrorPad_reflect": raw.MirrorPad(input=a, paddings=[[1, 2], [3, 0]], mode="REFLECT"),
        "MirrorPad_symmetric": raw.MirrorPad(input=a, paddings=[[0, 0], [4, 1]], mode="SYMMETRIC"),
        "DepthToSpace": raw.DepthToSpace(input=tf.reshape(x[0], [1, 2, 4, 8]), block_size=2),
        "SpaceToDepth": raw.SpaceToDepth(input=x[:1, :2], block_size=2),
        "SpaceToBatchND": raw.SpaceToBatchND(input=small, block_shape=[3, 2], paddings=[[1, 1], [0, 1]]),
        "BatchToSpaceND": raw.BatchToSpaceND(input=x[0], block_shape=[2], crops=[[1, 2]]),
        "LRN": raw.LRN(input=x[:1, :1], depth_radius=1, bias=2.0, alpha=0.5, beta=0.75),
        "FusedBatchNorm": raw.FusedBatchNorm(x=small, **norm, is_training=False).y,
        "FusedBatchNormV2": raw.FusedBatchNormV2(x=small, **norm).batch_variance,
        "FusedBatchNormV3_NCHW": raw.FusedBatchNormV3(x=turned, **norm, is_training=False, **first).y,
        "FusedBatchNormV3_NDHWC": raw.FusedBatchNormV3(x=volume[:, :1], **norm, data_format="NDHWC").y,
        "Conv2D_grouped": tf.nn.conv2d(x[:1], values(2, 2, 2, 6), 2, "SAME"),
        "Conv2D_NCHW": channels_first(raw.Conv2D, turned, filter=values(2, 2, 2, 3), strides=[1, 1, 2, 1]),
        "Depthwise_NCHW": channels_first(raw.DepthwiseConv2dNative, turned, filter=values(2, 2, 2, 2), strides=[1] * 4),
        "AvgPool_NCHW": raw.AvgPool(value=turned, **window),
        "MaxPool_NCHW": raw.MaxPool(input=turned, **window),
        "MaxPoolV2": raw.MaxPoolV2(input=small, ksize=[1, 2, 2, 1], strides=[1, 2, 1, 1], padding="VALID"),
        "Conv3D": tf.nn.conv3d(volume, values(3, 2, 2, 2, 2), [1, 2, 1, 2, 1], "SAME"),
        "Conv3D_valid": tf.nn.conv3d(volume, values(2, 3, 2, 2, 1), [1] * 5, "VALID"),
        "MaxPool3D": raw.MaxPool3D(input=volume, **cubic, padding="SAME"),
        "AvgPool3D": raw.AvgPool3D(input=volume, **cubic, padding="SAME"),
    }


def reordering_ops(x: tf.Tensor, values: Callable[..., Array]) -> dict[str, tf.Tensor]:
    """Scans, segments, scatters and resampling. `x` has shape [7, 3]."""
    whole = tf.cast(x * 3, tf.int32)
    image, volume = tf.reshape(x[:6], [1, 2, 3, 3]), tf.reshape(x[:6], [1, 3, 3, 1, 2])
    ids, shuffled = [0, 0, 0, 2, 3, 3, 5], tf.constant([3, 0, -1, 3, 1, 3, 3], tf.int64)
    results = {}
    for kind in ["Sum", "Mean", "Prod", "Max", "Min"]:
        results[f"Segment{kind}"] = getattr(raw, f"Segment{kind}")(data=x, segment_ids=ids)
    for kind in ["Prod", "Max", "Min"]:
        op = getattr(raw, f"UnsortedSegment{kind}")
        results[f"UnsortedSegment{kind}"] = op(data=x, segment_ids=shuffled, num_segments=5)
        results[f"UnsortedSegment{kind}_int"] = op(data=whole, segment_ids=whole % 4, num_segments=5)
    for kind in ["Sum", "Mean", "SqrtN"]:
        op = getattr(raw, f"SparseSegment{kind}")
        results[f"SparseSegment{kind}"] = op(data=x, indices=[6, 1, 1, 2], segment_ids=[0, 2, 2, 2])
    for mode in ["align_corners", "half_pixel_centers", None]:
        flags = {mode: True} if mode else {}
        results[f"ResizeBicubic_{mode}"] = raw.ResizeBicubic(images=image, size=[5, 2], **flags)
    spread = {"input": volume, "filters": values(3, 2, 2, 1, 2), "strides": [1, 2, 1, 2, 1]}
    return results | {
        "SegmentMean_int": raw.SegmentMean(data=whole, segment_ids=ids),
        "UnsortedSegmentMax_none": raw.UnsortedSegmentMax(data=x[:0], segment_ids=shuffled[:0], num_segments=1),
        "Cumprod": tf.math.cumprod(x),
        "Cumprod_backwards": tf.math.cumprod(whole, -1, exclusive=True, reverse=True),
        "DenseBincount": raw.DenseBincount(input=tf.abs(whole), size=4, weights=whole[0, :0], binary_output=True),
        "DenseBincount_weighted": raw.DenseBincount(input=tf.abs(whole[:, 0]), size=4, weights=x[:, 1]),
        "TensorScatterSub": raw.TensorScatterSub(tensor=x, indices=[[2, 1], [2, 1]], updates=x[0, :2]),
        "TensorScatterUpdate": raw.TensorScatterUpdate(tensor=x, indices=[[5], [0], [5]], updates=-x[:3]),
        "ReverseSequence": tf.reverse_sequence(image, [3, 0, 2], seq_axis=2, batch_axis=3),
        "Bucketize": raw.Bucketize(input=x, boundaries=[-1.0, 0.0, 0.5]),
        "Bucketize_int": raw.Bucketize(input=whole, boundaries=[-1.0, 0.0, 2.5]),
        "FakeQuantArgs": raw.FakeQuantWithMinMaxArgs(inputs=x, min=0.3, max=1.7, num_bits=4),
        "FakeQuantVars": raw.FakeQuantWithMinMaxVars(inputs=x, min=-1.0, max=1.3, narrow_range=True),
        "FakeQuantVars_unset": raw.FakeQuantWithMinMaxVars(inputs=x, min=0.0, max=0.0),
        "FakeQuantPerChannel": raw.FakeQuantWithMinMaxVarsPerChannel(inputs=x, min=[-1, -3, -2], max=[1.1, -0.7, 6]),
        "Conv3DTranspose": tf.nn.conv3d_transpose(**spread, output_shape=[1, 6, 3, 2, 1], padding="SAME"),
        "Conv3DTranspose_valid": tf.nn.conv3d_transpose(**spread, output_shape=[1, 8, 4, 2, 1], padding="VALID"),
        "Xlog1py": raw.Xlog1py(x=tf.round(x), y=tf.abs(x)),
    }


def first_argument(op: str) -> str:
    if op in ("Selu", "Softsign"):
        return "features"
    return "t" if op == "L2Loss" else "input" if op in ("Snapshot", "PreventGradient", "GuaranteeConst") else "x"


def channels_first(op: Callable, x: tf.Tensor, **attrs: object) -> tf.Tensor:
    return op(input=x, padding="SAME", data_format="NCHW", **attrs)
