"""TensorFlow's side of each row. protocol.js states what it is told."""

import base64
import json
import sys
import time

import numpy as np
import tensorflow as tf

LEARNING_RATE = 0.01


def add(a, b):
    return lambda: tf.add(a, b)


def matmul(a, b):
    return lambda: tf.matmul(a, b)


def gelu(x):
    compiled = tf.function(lambda v: tf.nn.gelu(v, approximate=True), jit_compile=True)
    return lambda: compiled(x)


def softmax(x):
    return lambda: tf.nn.softmax(x)


def conv(x, kernel):
    return lambda: tf.nn.conv2d(x, kernel, 1, "SAME")


def train(x, labels, *initial):
    variables = [tf.Variable(value) for value in initial]

    @tf.function
    def step(x, labels):
        w1, b1, w2, b2, w3, b3 = variables
        with tf.GradientTape() as tape:
            hidden = tf.nn.relu(tf.nn.bias_add(x @ w1, b1))
            hidden = tf.nn.relu(tf.nn.bias_add(hidden @ w2, b2))
            logits = tf.nn.bias_add(hidden @ w3, b3)
            loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits))
        for variable, gradient in zip(variables, tape.gradient(loss, variables)):
            variable.assign_sub(LEARNING_RATE * gradient)
        return loss

    # The loss that is checked is the second step's, which depends on every gradient.
    step(x, labels)
    return lambda: step(x, labels)


def decode(tensor):
    values = np.frombuffer(base64.b64decode(tensor["data"]), np.float32)
    return tf.constant(values.reshape(tensor["shape"]))


def serve(work):
    run = work(*map(decode, json.loads(sys.stdin.readline())["inputs"]))
    print(json.dumps(base64.b64encode(run().numpy().tobytes()).decode()), flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            run()
        print((time.perf_counter() - start) * 1000, flush=True)


def main():
    works = {work.__name__: work for work in (add, matmul, gelu, softmax, conv, train)}
    serve(works[sys.argv[1]])


if __name__ == "__main__":
    main()
