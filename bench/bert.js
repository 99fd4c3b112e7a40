// A BERT of MiniLM's size as an ONNX model, with the nodes that PyTorch's exporter writes and seeded weights.
import protobuf from 'protobufjs';
import { sampleValues } from './measure.js';

const SCHEMA = `syntax = "proto2";
  message Tensor { repeated int64 dims = 1; optional int32 type = 2; optional string name = 8; optional bytes data = 9; }
  message Attribute { optional string name = 1; optional int64 i = 3; repeated int64 ints = 8; optional int32 type = 20; }
  message Node { repeated string input = 1; repeated string output = 2; optional string op = 4; repeated Attribute attribute = 5; }
  message Element { optional int32 type = 1; }
  message Type { optional Element tensor = 1; }
  message Info { optional string name = 1; optional Type type = 2; }
  message Graph { repeated Node node = 1; optional string name = 2; repeated Tensor weight = 5; repeated Info input = 11; repeated Info output = 12; }
  message Opset { optional int64 version = 2; }
  message Model { optional int64 version = 1; optional Graph graph = 7; repeated Opset opset = 8; }`;
const [FLOAT32, INT64] = [1, 7];

export const MINILM = { layers: 6, width: 384, heads: 12, vocabulary: 30_522, length: 128 };

/** It takes `ids` and `mask`, both int64 of `[batch, length]`, and gives `y`. */
export function bertModel({ layers, width, heads, vocabulary, length }) {
  const [nodes, weights] = [[], []];
  const stored = (dims, values) => {
    const type = values instanceof Float32Array ? FLOAT32 : INT64;
    weights.push({ dims, type, name: `w${weights.length}`, data: new Uint8Array(values.buffer) });
    return weights.at(-1).name;
  };
  const floats = (dims, offset = 0) =>
    stored(
      dims,
      sampleValues(
        dims.reduce((a, b) => a * b),
        weights.length,
        0.1,
      ).map((value) => value + offset),
    );
  const scalar = (value) => stored([], Float32Array.of(value));
  const ints = (...values) => stored([values.length], BigInt64Array.from(values, BigInt));
  const op = (name, input, attributes = {}) => {
    const attribute = Object.entries(attributes).map(([name, value]) =>
      Array.isArray(value) ? { name, type: 7, ints: value } : { name, type: 2, i: value },
    );
    nodes.push({ op: name, input, output: [`v${nodes.length}`], attribute });
    return nodes.at(-1).output[0];
  };
  const dense = (x, from, to) => op('Add', [floats([to]), op('MatMul', [x, floats([from, to])])]);
  const norm = (x) => op('LayerNormalization', [x, floats([width], 1), floats([width])], { axis: -1 });

  const seen = op('Cast', [op('Unsqueeze', ['mask', ints(1, 2)])], { to: FLOAT32 });
  const mask = op('Mul', [op('Sub', [scalar(1), seen]), scalar(-3.4028234663852886e38)]);
  let x = norm(op('Add', [op('Gather', [floats([vocabulary, width]), 'ids']), floats([length, width])]));
  for (let layer = 0; layer < layers; layer++) {
    const [query, key, value] = [
      [0, 2, 1, 3],
      [0, 2, 3, 1],
      [0, 2, 1, 3],
    ].map((perm) =>
      op('Transpose', [op('Reshape', [dense(x, width, width), ints(0, 0, heads, width / heads)])], { perm }),
    );
    const scores = op('Add', [op('Div', [op('MatMul', [query, key]), scalar(Math.sqrt(width / heads))]), mask]);
    const mixed = op('Transpose', [op('MatMul', [op('Softmax', [scores], { axis: -1 }), value])], {
      perm: [0, 2, 1, 3],
    });
    x = norm(op('Add', [dense(op('Reshape', [mixed, ints(0, 0, width)]), width, width), x]));
    const up = dense(x, width, 4 * width);
    const gelu = op('Mul', [
      op('Mul', [up, op('Add', [op('Erf', [op('Div', [up, scalar(Math.SQRT2)])]), scalar(1)])]),
      scalar(0.5),
    ]);
    x = norm(op('Add', [dense(gelu, 4 * width, width), x]));
  }
  nodes.at(-1).output = ['y'];

  const info = (name, type) => ({ name, type: { tensor: { type } } });
  const graph = {
    name: 'bert',
    node: nodes,
    weight: weights,
    input: ['ids', 'mask'].map((name) => info(name, INT64)),
    output: [info('y', FLOAT32)],
  };
  return protobuf
    .parse(SCHEMA)
    .root.lookupType('Model')
    .encode({ version: 8, graph, opset: [{ version: 17 }] })
    .finish();
}
