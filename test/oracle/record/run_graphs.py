"""Runs GraphDefs in TensorFlow and prints their results. The argument is a JSON file of {path, feeds, fetches}."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from tensor_json import Json, compact, encode_tensor


def run(path: str, feeds: dict[str, Json], fetches: list[str]) -> list[Json]:
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(Path(path).read_bytes()), name="")
        values = {f"{name}:0": np.array(x["data"], x["dtype"]).reshape(x["shape"]) for name, x in feeds.items()}
        names = [name if ":" in name else f"{name}:0" for name in fetches]
        return [encode_tensor(np.asarray(result)) for result in session.run(names, values)]


if __name__ == "__main__":
    print(compact([run(**each) for each in json.loads(Path(sys.argv[1]).read_text())]))
