"""TensorFlow's own client, running a chain of tiny ops on a cluster task. protocol.js states what it is told."""

import sys

import tensorflow as tf
from tensorflow_peer import serve


def main():
    address, length = sys.argv[1], int(sys.argv[2])
    tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": [address]}))

    def chain(step):
        with tf.device("/job:worker/task:0/device:CPU:0"):
            increment = tf.identity(step)

        def run():
            with tf.device(increment.device):
                total = increment
                for _ in range(length):
                    total = tf.raw_ops.AddV2(x=total, y=increment)
            total.numpy()
            return total

        return run

    serve(chain)


if __name__ == "__main__":
    main()
