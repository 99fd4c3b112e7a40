"""Records from TensorFlow the bitwise ops, Bitcast, random values and dynamic slices, in the format of ops.jsonl."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tensor_json import Array, Json, compact, encode_tensor

BINARY_OPS = ["BitwiseAnd", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"]
RAW_OPS = [*BINARY_OPS, "Invert", "Bitcast", "StatelessRandomUniformInt"]
INTEGERS = ["int32", "int64", "uint8", "int8"]
FLOATS = ["float32", "float64", "float16", "bfloat16"]
EXACT = {"rtol": 0, "atol": 0}
SEEDS = [np.array([12, -34], np.int32), np.array([-(2**40) - 5, 2**62 + 9], np.int64)]
raw = tf.raw_ops


def array(values: Any, dtype: str = "int32") -> Array:
    return np.array(values, tf.as_dtype(dtype).as_numpy_dtype)


def line(op: str, inputs: list[Array], output: Any, attrs: Json | None = None, **rest: Any) -> Json:
    outputs = [encode_tensor(np.asarray(output))]
    return {"op": op, "attrs": attrs or {}, "inputs": [encode_tensor(x) for x in inputs], "outputs": outputs} | rest


def integers(rng: np.random.Generator, dtype: str, count: int) -> Array:
    """The extremes of a dtype, and then any values."""
    info = np.iinfo(dtype)
    drawn = rng.integers(info.min, info.max, count - 4, dtype, endpoint=True)
    return np.concatenate([array([info.min, info.max, 0, 1], dtype), drawn])


def bitwise(rng: np.random.Generator) -> Iterator[Json]:
    for dtype in INTEGERS:
        x, width = integers(rng, dtype, 7)[:, None], np.iinfo(dtype).bits
        shifts = array([0, 1, 5, width - 2, width - 1, width, 100] + ([] if dtype == "uint8" else [-1]), dtype)
        for op in BINARY_OPS:
            y = shifts if op.endswith("Shift") else integers(rng, dtype, 6)
            yield line(op, [x, y], getattr(raw, op)(x=x, y=y))
        yield line("Invert", [x], raw.Invert(x=x))


def bitcasts(rng: np.random.Generator) -> Iterator[Json]:
    def call(x: Array, to: str) -> Json:
        return line("Bitcast", [x], tf.bitcast(x, to), {"type": to}, **EXACT)

    for source in FLOATS:
        x = array([0, -0.0, 1, -1.5, 3e-4, 60000, np.inf, -np.inf, *rng.normal(size=4)], source)
        for target in INTEGERS:
            ratio = np.dtype(target).itemsize // x.itemsize
            floats = x.reshape(-1, ratio) if ratio > 1 else x
            yield call(floats, target)
            yield call(tf.bitcast(floats, target).numpy(), source)
    for source in INTEGERS:
        for target in INTEGERS:
            ratio = max(np.dtype(target).itemsize // np.dtype(source).itemsize, 1)
            yield call(integers(rng, source, 8).reshape(-1, ratio), target)
    yield call(array([1, -2.5, 0.1], "float16"), "bfloat16")
    yield call(array([[1, -2.5], [3, 0.1]], "bfloat16"), "float32")
    yield call(array(-7), "uint8")


def randoms(rng: np.random.Generator) -> Iterator[Json]:
    shape, whole, begin, size = array([3, 7]), [4, 3, 7], [1, 1, 3], [2, 2, 3]
    for seed, dtypes in zip(SEEDS, (FLOATS[::2], FLOATS[1::2])):
        for distribution in ("uniform", "normal"):
            op = f"StatelessRandom{distribution.title()}"
            exact = EXACT if distribution == "uniform" else {}
            half = dtypes[1]
            yield line(
                op, [shape, seed], getattr(raw, op)(shape=shape, seed=seed, dtype=half), {"dtype": half}, **exact
            )
            for dtype in dtypes:
                block = tf.slice(getattr(raw, op)(shape=whole, seed=seed, dtype=dtype), begin, size)
                attrs = {"dtype": dtype, "distribution": distribution, "shape": whole, "begin": begin, "size": size}
                yield line("StatelessRandomSlice", [seed], block, attrs, **exact)
        for dtype in INTEGERS[:2]:
            info = np.iinfo(dtype)
            for bounds in ((-3, 10), (info.min, info.max) if seed.dtype == np.int32 else (0, info.max // 3 * 2)):
                low, high = (array(bound, dtype) for bound in bounds)
                drawn = raw.StatelessRandomUniformInt(shape=shape, seed=seed, minval=low, maxval=high)
                yield line("StatelessRandomUniformInt", [shape, seed, low, high], drawn)

        x, dy = (rng.normal(size=(3, 7)).astype(np.float32) for _ in range(2))
        with tf.GradientTape() as tape:
            tape.watch(watched := tf.constant(x))
            y = tf.nn.experimental.stateless_dropout(watched, 0.3, seed, rng_alg="philox")
        grad = {"upstream": [encode_tensor(dy)], "inputs": [encode_tensor(tape.gradient(y, watched, dy).numpy()), None]}
        yield line("Dropout", [x, seed], y, {"rate": 0.3}, grad=grad)

        # TensorFlow's own sampler has another stream. This is Gumbel's trick on its uniform values.
        uniform = raw.StatelessRandomUniform(shape=[3, 5, 7], seed=seed).numpy().astype(np.float64) + 2.0**-24
        x[:, 2] = -np.inf
        yield line("Categorical", [x, array(5), seed], array(np.argmax(x[:, None] - np.log(-np.log(uniform)), -1)))


def dynamic_slices(rng: np.random.Generator) -> Iterator[Json]:
    take = tf.function(xla.dynamic_slice, jit_compile=True)
    put = tf.function(xla.dynamic_update_slice, jit_compile=True)
    for dtype, starts, sizes in (
        ("float32", [1, 0, 2], [2, 4, 2]),
        ("float32", [-5, 2**31 - 1, -(2**31)], [1, 2, 3]),
        ("bfloat16", [0, 3, 0], [3, 1, 5]),
        ("int8", [2, 2, 2], [3, 4, 5]),
        ("int64", [1, 1, 1], [2, 0, 2]),
    ):
        x, update, at = (
            array(rng.normal(size=(3, 4, 5)) * 9, dtype),
            array(rng.normal(size=sizes) * 9, dtype),
            array(starts),
        )
        block, updated = take(x, at, sizes), put(x, update, at)
        taken = line("DynamicSlice", [x, at, array(sizes)], block, **EXACT)
        replaced = line("DynamicUpdateSlice", [x, update, at], updated, **EXACT)
        if dtype in FLOATS:
            # Both ops are linear, so XLA's own results give their gradients.
            dx = encode_tensor(put(np.zeros_like(x), update, at).numpy())
            taken["grad"] = {"upstream": [encode_tensor(update)], "inputs": [dx, None, None]}
            gradients = [encode_tensor(each.numpy()) for each in (put(x, np.zeros_like(update), at), block)]
            replaced["grad"] = {"upstream": [encode_tensor(x)], "inputs": [*gradients, None]}
        yield from (taken, replaced)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")
    rng = np.random.default_rng(args.seed)
    lines = [each for group in (bitwise, bitcasts, randoms, dynamic_slices) for each in group(rng)]
    args.out.write_text("".join(compact({"id": f"{x['op']}/bits{i}"} | x) + "\n" for i, x in enumerate(lines)))


if __name__ == "__main__":
    main()
