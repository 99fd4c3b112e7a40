"""Starts one task of a TensorFlow cluster, with the settings that tensoryard's client needs.

    python server.py '{"worker": ["host0:2222", "host1:2222"]}' worker 0

The server listens on all interfaces and has no authentication: whoever reaches its port can run code as this user.
"""

import argparse
import json
import os
import signal
import sys
import threading


def exit_after(wait):
    wait()
    os._exit(0)


def read_to_end(descriptor):
    while os.read(descriptor, 4096):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cluster", type=json.loads, help="each job's addresses, as JSON")
    parser.add_argument("job")
    parser.add_argument("task", type=int)
    parser.add_argument("--exit-with-stdin", action="store_true", help="end when standard input does")
    args = parser.parse_args()
    # With coordination on, TensorFlow takes SIGTERM for a notice of preemption and carries on. Blocked, it comes here.
    endings = {signal.SIGINT, signal.SIGTERM}
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, endings)
        threading.Thread(target=exit_after, args=[lambda: signal.sigwait(endings)], daemon=True).start()
    if args.exit_with_stdin:
        threading.Thread(target=exit_after, args=[lambda: read_to_end(sys.stdin.fileno())], daemon=True).start()

    # One thread serves all of a server's streams, so two tasks that stream requests to each other deadlock.
    os.environ["TF_ENABLE_EAGER_CLIENT_STREAMING_ENQUEUE"] = "false"
    # oneDNN's kernels round differently from one processor to the next.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # XLA's maximum and minimum would drop a NaN.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_enable_fast_min_max=false")
    # Otherwise TensorFlow asks a cloud's metadata service where it is.
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow as tf

    # A waiting collective or copy holds one of these threads, and with none left the server answers nothing.
    config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=32)
    server = tf.distribute.Server(args.cluster, args.job, args.task, protocol="grpc", config=config)
    print(f"Serving /job:{args.job}/task:{args.task} with TensorFlow {tf.__version__}", flush=True)
    server.join()


if __name__ == "__main__":
    main()
