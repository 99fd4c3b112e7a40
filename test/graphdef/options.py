"""Prints, as JSON, what TensorFlow gives for `z` in each GraphDef file named: nested lists, or null for an error."""

import json
import sys
from pathlib import Path

import tensorflow as tf


def run(path):
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(Path(path).read_bytes()), name="")
            z = session.run("z:0")
    except (tf.errors.InvalidArgumentError, ValueError):
        return None
    return (z.astype(str) if z.dtype == object else z).tolist()


print(json.dumps([run(path) for path in sys.argv[1:]]))
