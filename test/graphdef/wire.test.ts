// Tensors to and from TensorFlow's message, in each of its encodings.
import type { HostTensor } from 'tensoryard';
import { wire } from 'tensoryard/plugins/graphdef';
import { expect, test } from 'vitest';
import { expectThrow } from '../support/core.js';

const codec = wire.loadSchema('test')<wire.TensorProto>('TensorProto');
const arrived = (proto: wire.TensorProto) => wire.decodeTensor(codec.decode(codec.encode(proto)));
const three = (dtype: HostTensor['dtype']) => ({ dtype: wire.encodeType(dtype), tensor_shape: wire.encodeShape([3]) });

test.each<[HostTensor['dtype'], HostTensor['data'], wire.TensorProto]>([
  ['float32', Float32Array.of(-0, NaN, NaN), { float_val: [-0, NaN] }],
  ['float64', Float64Array.of(0.1, 0.1, 0.1), { double_val: [0.1] }],
  ['int32', Int32Array.of(-1, 2, 3), { int_val: [-1, 2, 3] }],
  ['int32', Int32Array.of(0, 0, 0), {}],
  ['uint8', Uint8Array.of(255, 7, 7), { int_val: [255, 7] }],
  [
    'int64',
    BigInt64Array.of(-(2n ** 63n), 2n ** 53n + 1n, 2n ** 53n + 1n),
    { int64_val: [-(2n ** 63n), 2n ** 53n + 1n].map(wire.toInt64) },
  ],
  ['int8', Int8Array.of(-128, 127, 127), { int_val: [-128, 127] }],
  ['float16', Uint16Array.of(0x3c00, 0xfe01, 0xfe01), { half_val: [0x3c00, 0xfe01] }],
  ['bfloat16', Uint16Array.of(0xbf80, 0xbf80, 0xbf80), { half_val: [0xbf80] }],
  ['bool', Uint8Array.of(0, 1, 1), { bool_val: [false, true] }],
  ['string', ['', 'é', 'é'], { string_val: ['', 'é'].map((text) => Buffer.from(text)) }],
  [
    'string',
    ['', 'a'.repeat(129), 'é'],
    { tensor_content: Buffer.concat([Buffer.of(0, 129, 1, 2), Buffer.from(`${'a'.repeat(129)}é`)]) },
  ],
])('%s, case %#', (dtype, data, values) => {
  const tensor = { dtype, shape: [3], data };
  expect(arrived({ ...three(dtype), ...values })).toEqual(tensor);
  expect(arrived(wire.encodeTensor(tensor))).toEqual(tensor);
});

test('aligned values are not copied', () => {
  const data = Float32Array.of(1, 2, 3);
  const decoded = wire.decodeTensor(wire.encodeTensor({ dtype: 'float32', shape: [3], data }));
  expect((decoded.data as Float32Array).buffer).toBe(data.buffer);
});

test('strings that are damaged, or are not text, are refused', () => {
  expectThrow(
    () => arrived({ ...three('string'), tensor_content: Buffer.of(1, 1, 200) }),
    'INVALID_ARGUMENT',
    'lengths',
  );
  expectThrow(() => arrived({ ...three('string'), string_val: [Buffer.of(255)] }), 'UNIMPLEMENTED', 'UTF-8');
});
