// What the recorded files hold. The recorder writes these values, and the tests expect them.
export const TENSORS = {
  float32: { shape: [2, 3], data: Float32Array.of(1.5, -0, NaN, Infinity, 1e-42, -3e38) },
  float64: { shape: [3, 1, 2], data: Float64Array.of(Math.PI, -Infinity, 5e-324, 1e300, 0.1, -2) },
  int32: { shape: [4], data: Int32Array.of(-(2 ** 31), -1, 0, 2 ** 31 - 1) },
  int64: { shape: [2, 2], data: BigInt64Array.of(-(2n ** 63n), 2n ** 53n + 1n, 0n, 2n ** 63n - 1n) },
  uint8: { shape: [3], data: Uint8Array.of(0, 128, 255) },
  bool: { shape: [1, 3], data: Uint8Array.of(1, 0, 1) },
};

/** Names that a later version could mistake for a path in a structure, or for a part. */
export const ODD_NAMES = ['a/b', 'a', 'a.b', '0', 'mail@home', 'größe'];

export const METADATA = { step: '12', note: 'größe "1"' };

export const NPY_LAYOUTS = {
  big: { byteOrder: 'big' },
  fortran: { fortranOrder: true },
  v2: { version: 2 },
  v3: { version: 3 },
};

/** The parts of parallel variables, one for each of three replicas. */
export const PARTS = {
  mirrored: [0, 1, 2].map(() => [1, 2]),
  different: [0, 1, 2].map((replica) => [replica, 10 + replica]),
  uneven: [[1, 2], [3, 4], [5]],
};

export const GRAPH_FEEDS = {
  images: { shape: [2, 4, 4, 1], data: Float32Array.from({ length: 32 }, (_, i) => Math.sin(i)) },
  shift: { shape: [3], data: Float32Array.of(0.5, 0, -0.5) },
};
