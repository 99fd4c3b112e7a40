"""In the working folder, runs the graphs that a JSON file lists, and writes and runs theirs.pb. It prints all results as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

ops = tf.raw_ops


def run(graph_def, feeds, fetches):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        results = session.run({name: f"{name}:0" for name in fetches}, feeds)
    return {name: describe(np.asarray(x)) for name, x in results.items()}


def describe(x):
    values = x.astype("float64").ravel().tolist()
    return {"dtype": x.dtype.name, "shape": x.shape, "values": [json.dumps(value) for value in values]}


def run_job(job):
    feeds = {f"{name}:0": np.array(x["values"], x["dtype"]).reshape(x["shape"]) for name, x in job["feeds"].items()}
    return run(tf.compat.v1.GraphDef.FromString(Path(job["file"]).read_bytes()), feeds, job["fetches"])


def outputs_in(dtype):
    x = tf.compat.v1.placeholder(dtype, [2, 3], name=f"x_{dtype.name}")
    packed = tf.constant(np.array([[1, -2], [3, 5], [-7, 9]]).astype(dtype.as_numpy_dtype))
    yield packed
    yield tf.constant(-3, dtype, [2, 2])
    yield x * tf.constant(2, dtype) + tf.constant([1, -2, 3], dtype)
    yield tf.cast(x, tf.float32)
    yield tf.matmul(x, packed, output_type=tf.int32 if dtype.is_integer else None)
    yield ops.UnsortedSegmentMax(data=x, segment_ids=[2, 2], num_segments=3)
    yield tf.linalg.band_part(x, 0, 1)
    if dtype.is_floating:
        yield tf.nn.softsign(x)
        yield tf.math.erfc(x)
        yield ops.SegmentMean(data=x, segment_ids=[0, 0])
        yield tf.nn.l2_loss(x)
        ones = tf.ones([3])
        image = tf.reshape(x, [1, 1, 2, 3])
        yield from ops.FusedBatchNormV3(x=image, scale=ones, offset=ones, mean=[], variance=[], is_training=True)[:3]


def theirs():
    dtypes = [tf.float16, tf.bfloat16, tf.int8]
    with tf.Graph().as_default() as graph:
        results = [tf.identity(y, f"{dtype.name}_{i}") for dtype in dtypes for i, y in enumerate(outputs_in(dtype))]
    Path("theirs.pb").write_bytes(graph.as_graph_def().SerializeToString())
    feeds = {f"x_{dtype.name}:0": [[1, -2, 3], [4, 0, -6]] for dtype in dtypes}
    return run(graph.as_graph_def(), feeds, [y.op.name for y in results])


ours = [run_job(each) for each in json.loads(Path(sys.argv[1]).read_text())]
print(json.dumps({"ours": ours, "theirs": theirs()}))
