"""Freezes graphs by Keras, tf.function, TensorFlow 1 sessions and Grappler, and records one run of each."""

import argparse
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.framework.convert_to_constants import (
    convert_variables_to_constants_v2,
)
from tensorflow.python.grappler import tf_optimizer

from rewritten_ops import reordering_ops, rewritten_ops
from tensor_json import Array, compact, encode_tensor

v1 = tf.compat.v1
Frozen = tuple[GraphDef, dict[str, Array], list[str]]


def values(*shape: int) -> Array:
    return np.random.uniform(-2, 2, shape).round(2).astype(np.float32)


def freeze(function: Callable, x: Array, unknown: int = 1) -> Frozen:
    """The first `unknown` axes of the input have no fixed length."""
    spec = tf.TensorSpec([None] * unknown + list(x.shape[unknown:]), x.dtype, "x")
    frozen = convert_variables_to_constants_v2(tf.function(lambda x: function(x)).get_concrete_function(spec))
    return frozen.graph.as_graph_def(), {"x:0": x}, [tensor.name for tensor in frozen.outputs]


def freeze_keras(build: Callable, x: Array) -> Frozen:
    given = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(given, build(given))
    for weight in model.weights:
        if len(weight.shape) == 1:
            weight.assign(np.random.uniform(0.2, 0.9, weight.shape))
    return freeze(model, x)


def keras_residual() -> Frozen:
    def build(x):
        x = layers.Conv2D(4, 3, strides=2)(layers.ZeroPadding2D()(layers.Rescaling(0.5, 0.1)(x)))
        x = layers.ReLU(6)(layers.BatchNormalization()(x))
        y = layers.SeparableConv2D(4, 3, padding="same", activation="swish")(x)
        y = layers.Conv2D(4, 3, padding="same", dilation_rate=2, activation="hard_swish")(y)
        y = layers.DepthwiseConv2D(3, padding="same", dilation_rate=2, activation="selu")(y)
        gate = layers.Dense(4, "sigmoid")(layers.GlobalAveragePooling2D(keepdims=True)(y))
        x = layers.GroupNormalization(2)(layers.Add()([x, layers.Multiply()([y, gate])]))
        x = layers.UpSampling2D()(x)[:, 1::2, ::2]
        x = layers.Concatenate()([layers.MaxPooling2D()(x), layers.AveragePooling2D(2)(x)])
        x = layers.Dropout(0.5)(layers.Flatten()(layers.PReLU()(x)))
        return layers.Dense(5, "softmax")(layers.Dense(6, "gelu")(x))

    return freeze_keras(build, values(3, 9, 9, 2))


def keras_unet() -> Frozen:
    def build(x):
        y = layers.LeakyReLU()(layers.Conv2D(3, 3, strides=2, padding="same")(x))
        y = layers.Conv2D(3, 3, padding="same", dilation_rate=2)(y)
        ups = [layers.UpSampling2D(interpolation="bilinear")(y)]
        ups.append(layers.Conv2DTranspose(2, 3, strides=2, padding="same", activation="elu")(y))
        return layers.Cropping2D(1)(layers.Conv2D(1, 1)(layers.Concatenate()([x, *ups])))

    return freeze_keras(build, values(3, 6, 8, 1))


def keras_attention() -> Frozen:
    def build(x):
        x = layers.Embedding(11, 6, mask_zero=True)(x)
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
        x = layers.EinsumDense("abc,cd->abd", (None, 6), "softsign", bias_axes="d")(x)
        return [layers.Dense(3)(layers.GlobalAveragePooling1D()(x)), layers.Attention()([x, x])]

    return freeze_keras(build, np.array([[3, 1, 4, 0], [10, 5, 9, 2], [6, 5, 0, 0]], np.int32))


def keras_recurrent() -> Frozen:
    def build(x):
        x = layers.MaxPooling1D()(layers.Conv1D(3, 2, padding="causal")(x))
        x = layers.Bidirectional(layers.GRU(2, unroll=True, return_sequences=True))(x)
        return layers.LSTM(3, unroll=True)(x)

    return freeze_keras(build, values(3, 4, 2))


def shape_arithmetic() -> Frozen:
    kernel = tf.Variable(values(4, 3, 5))

    def model(x):
        wide = tf.shape(x, tf.int64)
        flat = tf.reshape(x, [wide[0], tf.reduce_prod(wide[1:])])
        size = tf.cast(tf.cast(tf.shape(x)[1:3], tf.float32) * 1.5, tf.int32)
        position = tf.cast(tf.range(tf.shape(x)[1]), tf.float32)
        scaled = flat / tf.sqrt(tf.cast(tf.size(x[:1]), tf.float32))
        dilated = tf.nn.atrous_conv2d(x, values(2, 2, 3, 1), 2, "SAME")
        summed = tf.tensordot(x, kernel, 2) + position[:, None]
        return summed, scaled, tf.image.resize(x, size), tf.argmax(flat, 1), dilated

    return freeze(model, values(3, 2, 4, 3), unknown=2)


def data_dependent() -> Frozen:
    return freeze(lambda x: 2 * tf.boolean_mask(x, x[:, 0] > 0), values(6, 2))


def functions() -> Frozen:
    """Not passed through the freezer, which would inline the calls."""
    kernel = values(3, 4)

    @tf.function
    def inner(x):
        best = tf.math.top_k(tf.matmul(x, kernel), 2)
        return tf.split(best.values, 2, 1)[1], best.indices

    @tf.function
    def outer(x):
        second, indices = inner(tf.nn.softsign(x))
        return tf.nn.relu(second + inner(x)[0]), indices, x

    traced = tf.function(lambda x: outer(x)).get_concrete_function(tf.TensorSpec([None, 3], name="x"))
    return traced.graph.as_graph_def(), {"x:0": values(3, 3)}, [tensor.name for tensor in traced.outputs]


def session_graph() -> GraphDef:
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 6, 6, 2], "x")
        keep = v1.placeholder_with_default(1.0, [], "keep")

        def variable(*shape):
            return v1.Variable(np.abs(values(*shape)) - (len(shape) > 1), use_resource=False)

        y = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, variable(3, 3, 2, 4), 1, "SAME"), variable(4)))
        y = tf.nn.conv2d(tf.nn.lrn(y, 1, alpha=0.1), variable(1, 1, 4, 3), 2, "VALID")
        y = v1.nn.fused_batch_norm(y, *(variable(3) for _ in range(4)), is_training=False)[0]
        y = tf.nn.relu6(tf.nn.bias_add(tf.matmul(tf.reshape(y, [-1, 27]), variable(27, 5) / 9), variable(5)))
        y = tf.raw_ops.Div(x=y, y=keep) * tf.floor(tf.raw_ops.Add(x=keep, y=tf.random.uniform(tf.shape(y))))
        tf.nn.softmax(y, name="scores")
        session.run(v1.global_variables_initializer())
        return v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(add_shapes=True), ["scores"])


def session() -> Frozen:
    meta = v1.train.export_meta_graph(graph_def=session_graph(), graph=tf.Graph(), strip_default_attrs=True)
    return meta.graph_def, {"x:0": values(3, 6, 6, 2)}, ["scores:0"]


def grappler() -> Frozen:
    with tf.Graph().as_default() as graph:
        with graph.device("/device:CPU:0"):
            tf.import_graph_def(session_graph(), name="")
        graph.add_to_collection("train_op", graph.get_operation_by_name("scores"))
        meta = v1.train.export_meta_graph(graph=graph)
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.optimizers.extend(["constfold", "remap", "arithmetic", "dependency"])
    optimized = tf_optimizer.OptimizeGraph(config, meta)
    for node in optimized.node:
        node.ClearField("device")
    return optimized, {"x:0": values(3, 6, 6, 2)}, ["scores:0"]


def rewrites() -> Frozen:
    return each_op(rewritten_ops, [2, 4, 4, 4])


def reorderings() -> Frozen:
    return each_op(reordering_ops, [7, 3])


def branching(x: tf.Tensor) -> list[tf.Tensor]:
    tf.debugging.assert_less(x, 100.0, message="x is too large")
    total = tf.reduce_sum(tf.abs(x))
    inner = tf.cond(total > 0, lambda: tf.cond(total < 0, lambda: x + 1, lambda: x * 2), lambda: -x)
    return [inner, tf.cond(tf.shape(x)[1] > 5, lambda: x[:, 5:6], lambda: x[:, :1])]


def branches() -> Frozen:
    """The freezer turns each tf.cond into Switch and Merge."""
    return freeze(branching, values(3, 2), unknown=2)


def branch_functions() -> Frozen:
    traced = tf.function(branching).get_concrete_function(tf.TensorSpec([None, None], name="x"))
    graph_def = v1.graph_util.extract_sub_graph(traced.graph.as_graph_def(), [y.op.name for y in traced.outputs])
    return graph_def, {"x:0": values(3, 2)}, [y.name for y in traced.outputs]


def each_op(uses: Callable, shape: list[int]) -> Frozen:
    with tf.Graph().as_default() as graph:
        feeds = {"x:0": values(*shape)}
        results = uses(v1.placeholder(tf.float32, shape, "x"), values)
        fetches = [tf.identity(result, f"out/{name}").name for name, result in results.items()]
    return graph.as_graph_def(), feeds, fetches


def run(graph_def: GraphDef, feeds: dict[str, Array], fetches: list[str]) -> list[Array]:
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        return [np.asarray(output) for output in session.run(fetches, feeds)]


MODELS = (
    *(keras_residual, keras_unet, keras_attention, keras_recurrent),
    *(shape_arithmetic, data_dependent, functions, session, grappler),
    *(rewrites, reorderings, branches, branch_functions),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    for model in MODELS:
        keras.utils.set_random_seed(args.seed)
        graph_def, feeds, fetches = model()
        example = {
            "inputs": {name: encode_tensor(x) for name, x in feeds.items()},
            "outputs": {name: encode_tensor(y) for name, y in zip(fetches, run(graph_def, feeds, fetches))},
        }
        (args.out / f"{model.__name__}.pb").write_bytes(graph_def.SerializeToString(deterministic=True))
        (args.out / f"{model.__name__}.json").write_text(compact(example) + "\n")
        print(model.__name__, *sorted({node.op for node in graph_def.node}))


if __name__ == "__main__":
    main()
