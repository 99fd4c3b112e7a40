"""Freezes graphs that have loops, lists and branches, in each form that TensorFlow writes, and records their runs.

`while` is TensorFlow 2's functional form, `frames` is that form lowered by the freezer, and `v1` is TensorFlow 1's own.
`grappler` is that last form after Grappler has optimised it.
"""

import argparse
import base64
import gzip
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
from tensorflow.python.ops import list_ops

from tensor_json import Array, compact, encode_tensor

v1 = tf.compat.v1
raw = tf.raw_ops
V1_FORMS = ("v1", "grappler")
V2_FORMS = ("while", "frames")
ALL_FORMS = (*V2_FORMS, *V1_FORMS)
MODELS = []
BUILT = []


def values(*shape: int) -> Array:
    return np.random.uniform(-2, 2, shape).round(2).astype(np.float32)


def weights(*shape: int) -> Array:
    return np.random.RandomState(sum(shape)).uniform(-0.6, 0.6, shape).round(2).astype(np.float32)


def model(*shapes: tuple[int, ...], kept: tuple[str, ...], forms: tuple[str, ...] = ALL_FORMS) -> Callable:
    """Runs it on each shape. A length that differs between them is unknown. `kept` are the forms that tests get."""

    def add(function: Callable) -> Callable:
        MODELS.append((function, shapes, kept, forms))
        return function

    return add


def built_outside(build: Callable, x: tf.Tensor) -> list[tf.Tensor]:
    """A function is traced twice, and may make its variables only once."""
    if not BUILT:
        with tf.init_scope():
            given = keras.Input(x.shape[1:])
            BUILT.append(keras.Model(given, build(given)))
    return tf.nest.flatten(BUILT[0](x))


@model((2, 3, 2), (3, 34, 2), kept=("frames",), forms=V2_FORMS)
def keras_masked(x):
    def build(x):
        x = layers.Bidirectional(layers.GRU(2, return_sequences=True))(layers.Masking()(x))
        return layers.LSTM(2, return_state=True)(x)[1:]

    return built_outside(build, x * tf.cast(x[:, :, :1] > -1, tf.float32))


@model((2, 4, 2), (1, 34, 2), kept=("while",), forms=V2_FORMS)
def keras_stacked(x):
    def build(x):
        x = layers.SimpleRNN(2, return_sequences=True, go_backwards=True)(x)
        return layers.RNN([layers.LSTMCell(2), layers.GRUCell(1)], return_sequences=True)(x)

    return built_outside(build, x)


@model((2, 3, 3, 3, 1), (1, 35, 3, 3, 1), kept=(), forms=V2_FORMS)
def keras_conv_lstm(x):
    return built_outside(lambda x: layers.ConvLSTM2D(2, 2, padding="same")(x), x)


@model((3, 4, 2), (2, 70, 2), kept=("v1",))
def dynamic_rnn(x):
    """As tf.nn.dynamic_rnn builds it. The sequences' lengths come from the data, and so does the loop's."""
    steps, batch = tf.shape(x)[1], tf.shape(x)[0]
    lengths = steps - tf.cast(tf.abs(x[:, 0, 0]) * 1.4, tf.int32)
    rows = tf.TensorArray(tf.float32, steps).unstack(tf.transpose(x, [1, 0, 2]))
    bound = tf.minimum(steps, tf.maximum(1, tf.reduce_max(lengths)))

    def step(time, outputs, state):
        new = tf.tanh(tf.matmul(tf.concat([rows.read(time), state], 1), weights(4, 2)))
        done = time >= lengths
        return time + 1, outputs.write(time, v1.where(done, tf.zeros_like(new), new)), v1.where(done, state, new)

    start = (0, tf.TensorArray(tf.float32, steps), tf.zeros([batch, 2]))
    _, outputs, state = tf.while_loop(lambda time, *_: time < bound, step, start, maximum_iterations=steps)
    return outputs.read(bound - 1), state


@model((3, 2), (66, 1), (1, 2), kept=("v1",))
def folds(x):
    def step(total, row):
        return tf.sin(total) + row

    pairs = tf.map_fn(lambda row: (tf.reduce_max(row), tf.argmax(row)), x, fn_output_signature=(tf.float32, tf.int64))
    return tf.scan(step, x, reverse=True), tf.foldl(step, x), tf.foldr(step, x), *pairs


@model((2, 3), (34, 2), (1, 34), kept=("frames", "grappler"))
def nested(x):
    """A cond in a loop in a loop, all on data."""

    def element(total, value):
        return tf.cond(value > total, lambda: total + value / 2, lambda: total * 0.5)

    return [tf.map_fn(lambda row: tf.foldl(element, row, 0.0), x)]


@model((4,), (3,), (5,), (2,), kept=("while", "v1"))
def loop_in_cond(x):
    def root(a):
        def improve(guess, count):
            return (guess + a / guess) / 2, count + 1

        return tf.while_loop(lambda guess, _: tf.abs(guess * guess - a) > 1e-3, improve, (a, 0))

    return tf.cond(x[0] > 0, lambda: root(tf.reduce_sum(x * x) + 1), lambda: (x[1], tf.constant(-1)))


@model((3,), (4,), (5,), (6,), (7,), kept=V2_FORMS)
def cases(x):
    def pick(index, y):
        return tf.switch_case(index, [lambda: y + 1, lambda: y * 2, lambda: tf.tanh(y)], default=lambda: -y)

    _, y = tf.while_loop(lambda i, _: i < 5, lambda i, y: (i + 1, pick(i, y)), (0, x))
    return pick(tf.cast(x[0] * 2, tf.int32), x), y


@model((2, 3), (3, 3), kept=("frames",))
def decoder(x):
    """Greedy decoding: a cache and an array that grow until every sequence has ended."""

    def step(time, cache, tokens, ended):
        query = cache[:, -1:]
        mixed = tf.matmul(tf.nn.softmax(tf.matmul(query, cache, transpose_b=True)), cache)[:, 0]
        token = tf.argmax(tf.matmul(mixed, weights(3, 5)) + tf.cast(time, tf.float32) * weights(5), 1, tf.int32)
        cache = tf.concat([cache, tf.gather(weights(5, 3), token)[:, None]], 1)
        return time + 1, cache, tokens.write(time, token), ended | tf.equal(token, int(np.argmax(weights(5))))

    start = (0, x[:, None], tf.TensorArray(tf.int32, 0, dynamic_size=True), tf.zeros([tf.shape(x)[0]], tf.bool))
    shapes = (tf.TensorShape([]), tf.TensorShape([None, None, 3]), tf.TensorShape(None), tf.TensorShape([None]))
    _, cache, tokens, _ = tf.while_loop(lambda t, _, __, ended: (t < 9) & ~tf.reduce_all(ended), step, start, shapes)
    return tokens.stack(), tokens.size(), cache


@model((3,), (36,), kept=("while",))
def triangle(x):
    """Shapes that follow from the counter."""

    def step(i, sums, pieces):
        return i + 1, tf.concat([sums, [tf.reduce_mean(x[: i + 1])]], 0), pieces.write(i, x[: i % 3])

    start = (0, tf.zeros([0]), tf.TensorArray(tf.float32, tf.size(x), infer_shape=False))
    shapes = (tf.TensorShape([]), tf.TensorShape([None]), tf.TensorShape(None))
    _, sums, pieces = tf.while_loop(lambda i, *_: i < tf.size(x), step, start, shapes)
    return sums, pieces.concat()


@model((2, 4, 4, 2), (3, 3, 5, 2), kept=("v1", "while"))
def detection(x):
    """Resizes each image, and gives padded lists of its best boxes and their crops, with an assertion in the loop."""

    def best(image):
        corners = tf.reshape(tf.stack(tf.meshgrid([0.0, 0.1, 0.25], [0.0, 0.2, 0.3]), -1), [9, 2])
        boxes = tf.concat([corners, corners + 0.7 + tf.reshape(image, [9, 2]) / 8], 1)
        scores = tf.reshape(image[..., 0], [9])
        boxes, scores = tf.boolean_mask(boxes, scores > -1), tf.boolean_mask(scores, scores > -1)
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(scores < 50), ["a score is too large"])]):
            chosen = tf.image.non_max_suppression(boxes, scores, 4, 0.45, -0.5)
        given = {"boxes": boxes, "scores": scores, "max_output_size": 5}
        padded = {**given, "iou_threshold": 0.6, "score_threshold": 0.1, "pad_to_max_output_size": True}
        oldest = [raw.NonMaxSuppression(**given), raw.NonMaxSuppressionV2(**given, iou_threshold=0.3)]
        crops = [
            tf.image.crop_and_resize(image[None], tf.gather(boxes, chosen), 0 * chosen, size, method, 7)
            for size, method in [([3, 2], "bilinear"), ([1, 3], "nearest")]
        ]
        return (
            *(tf.pad(y, [[0, 5 - tf.shape(y)[0]]] + [[0, 0]] * (len(y.shape) - 1)) for y in (chosen, *oldest, *crops)),
            *raw.NonMaxSuppressionV4(**padded),
            *raw.NonMaxSuppressionV5(**padded, soft_nms_sigma=0.4),
        )

    images = tf.map_fn(lambda image: v1.image.resize_bilinear(image[None], [3, 3])[0], x)
    dtypes = [tf.int32] * 3 + [tf.float32] * 2 + [tf.int32] * 3 + [tf.float32, tf.int32]
    return tf.map_fn(best, images, fn_output_signature=tuple(dtypes))


@model((3, 2), (36, 2), kept=("while", "v1"))
def compaction(x):
    """Writes in a branch, at an index that depends on data, to an array of unknown element shape."""

    def step(i, count, kept):
        row = x[i]
        tf.debugging.assert_less(row, 50.0, message="x is too large")
        return i + 1, *tf.cond(row[0] > -1.5, lambda: (count + 1, kept.write(count, row)), lambda: (count, kept))

    start = (0, 0, tf.TensorArray(tf.float32, tf.shape(x)[0], infer_shape=False))
    _, count, kept = tf.while_loop(lambda i, *_: i < tf.shape(x)[0], step, start)
    return count, kept.read(count - 1)


@model((3,), (40,), kept=("while",), forms=V2_FORMS)
def after_gradient(x):
    """A tape has added lists to the loops, of which the last result needs some."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.while_loop(lambda i, _: i < tf.size(x), lambda i, y: (i + 1, tf.sin(y) + x / 4), (0, x))[1]
        z = tf.scan(lambda total, value: tf.cos(total) * value, x)
    tape.gradient(z, x)
    return y, z, tape_gradient(x)


def tape_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.sin(y)), (0, x))[1]
    return tape.gradient(y, x)


@model((4, 2), (6, 2), kept=("while",))
def list_ops_alone(x):
    def stack(items, shape=None):
        return list_ops.tensor_list_stack(items, tf.float32, element_shape=shape)

    def concat(items, leading=()):
        return raw.TensorListConcatV2(input_handle=items, element_shape=-1, leading_dims=leading, element_dtype=x.dtype)

    rows = list_ops.tensor_list_from_tensor(x, [-1])
    changed = list_ops.tensor_list_set_item(rows, 1, -x[0])
    shorter, last = list_ops.tensor_list_pop_back(changed, tf.float32)
    pushed = list_ops.tensor_list_push_back(list_ops.empty_tensor_list([2], tf.float32, 3), last)
    scattered = list_ops.tensor_list_scatter(x[:3], [4, 0, 2], [2])
    uneven = list_ops.tensor_list_split(x, [-1, 2], tf.cast([1, 0, tf.shape(x)[0] - 1], tf.int64))
    reserved = list_ops.tensor_list_reserve(None, 3, tf.float32)
    lists = [
        *(rows, changed, shorter, pushed, scattered),
        list_ops.tensor_list_set_item(changed, 1, x[2]),
        list_ops.tensor_list_set_item(rows, 2, 3 * x[0]),
        list_ops.tensor_list_push_back(shorter, x[0]),
        raw.TensorListResize(input_handle=shorter, size=7),
        raw.TensorListResize(input_handle=raw.TensorListResize(input_handle=changed, size=1), size=3),
        list_ops.tensor_list_set_item(pushed, 1, x[1], resize_if_index_out_of_bounds=True),
        list_ops.tensor_list_scatter(x[:3], [5, 1, 1], input_handle=scattered),
        list_ops.tensor_list_set_item(reserved, tf.argmax(x[:3, 0], output_type=tf.int32), x[1]),
        raw.TensorListScatter(tensor=x[:2], indices=[2, 1], element_shape=[2]),
        raw.TensorListScatterV2(tensor=x[:2], indices=[2, 1], element_shape=[2], num_elements=5),
        list_ops.tensor_list_concat_lists(scattered, scattered, tf.float32),
    ]
    return (
        *map(stack, lists),
        stack(reserved, [1, 2]),
        stack(list_ops.empty_tensor_list([3], tf.float32)),
        *concat(uneven),
        *concat(raw.TensorListResize(input_handle=uneven, size=4), [0, 0, 0, 2]),
        *raw.TensorListConcat(input_handle=changed, element_dtype=x.dtype, element_shape=[2]),
        list_ops.tensor_list_gather(changed, [1, 3, 1], tf.float32),
        list_ops.tensor_list_gather(changed, tf.math.top_k(x[:, 0], 2).indices, tf.float32),
        list_ops.tensor_list_gather(scattered, tf.zeros([0], tf.int32), tf.float32),
        list_ops.tensor_list_get_item(scattered, 3, tf.float32),
        list_ops.tensor_list_length(shorter),
        list_ops.tensor_list_element_shape(uneven, tf.int64),
        list_ops.tensor_list_element_shape(reserved, tf.int32),
    )


@model((4, 2), (6, 2), kept=("v1",), forms=V1_FORMS)
def array_ops_alone(x):
    pieces = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [1, tf.shape(x)[0] - 1])
    grown = tf.TensorArray(tf.float32, 1, dynamic_size=True, element_shape=[2]).scatter([3, 0], x[:2])
    # Only a control input orders this read after the write.
    plain = tf.TensorArray(tf.float32, 2, element_shape=[2])
    with tf.control_dependencies([plain.write(1, x[0]).flow]):
        late = plain.read(1)
    joined = raw.TensorArrayConcatV3(handle=pieces.handle, flow_in=pieces.flow, dtype=tf.float32)
    return *joined, grown.stack(), grown.size(), late


@model((3,), (40,), kept=("v1",), forms=V1_FORMS)
def body_uses_test(x):
    """Only TensorFlow 1 lets a body use what its condition has computed."""
    found = []

    def test(i, y):
        found.append(tf.cos(y))
        return (i < tf.size(x)) & (tf.reduce_sum(found[0]) > -100)

    return [tf.while_loop(test, lambda i, y: (i + 1, found[0] / 2 + x), (0, x))[1]]


def freeze(function: Callable, spec: tf.TensorSpec, form: str) -> tuple[GraphDef, list[str]]:
    if form in V2_FORMS:
        traced = tf.function(lambda x: list(function(x)), autograph=False).get_concrete_function(spec)
        frozen = convert_variables_to_constants_v2(traced, lower_control_flow=form == "frames")
        return frozen.graph.as_graph_def(), [y.name for y in frozen.outputs]
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            results = [tf.identity(y, "y") for y in function(v1.placeholder(spec.dtype, spec.shape, "x"))]
    finally:
        v1.enable_control_flow_v2()
    graph_def = v1.graph_util.extract_sub_graph(graph.as_graph_def(), [y.op.name for y in results])
    if form == "grappler":
        meta = v1.train.export_meta_graph(graph_def=graph_def, graph=tf.Graph())
        meta.collection_def["train_op"].node_list.value.extend(y.op.name for y in results)
        config = v1.ConfigProto()
        config.graph_options.rewrite_options.min_graph_nodes = -1
        config.graph_options.rewrite_options.optimizers.extend(["constfold", "arithmetic", "loop", "dependency"])
        graph_def = tf_optimizer.OptimizeGraph(config, meta)
    return graph_def, [y.name for y in results]


def record(function: Callable, shapes: tuple[tuple[int, ...], ...], form: str) -> dict:
    stated = [lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*shapes)]
    graph_def, fetches = freeze(function, tf.TensorSpec(stated, tf.float32, "x"), form)
    with tf.Graph().as_default(), v1.Session() as session:
        tf.import_graph_def(graph_def, name="")
        runs = [(x, session.run(fetches, {"x:0": x})) for x in (values(*shape) for shape in shapes)]
    return {
        "name": f"{function.__name__} {form}",
        "graph": base64.b64encode(gzip.compress(graph_def.SerializeToString(deterministic=True), mtime=0)).decode(),
        "runs": [
            {"x": encode_tensor(x), "outputs": {name: encode_tensor(np.asarray(y)) for name, y in zip(fetches, ys)}}
            for x, ys in runs
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--all", action="store_true", help="every model in every form that it has")
    args = parser.parse_args()
    with args.out.open("w") as out:
        for function, shapes, kept, forms in MODELS:
            for form in forms if args.all else kept:
                keras.utils.set_random_seed(args.seed)
                BUILT.clear()
                print(compact(record(function, shapes, form)), file=out)


if __name__ == "__main__":
    main()
