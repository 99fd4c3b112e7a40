// The recorded graphs, and small ones written by hand.
import { readdirSync, readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import type { HostTensor, Tensor, ValueType } from 'tensoryard';
import { wire } from 'tensoryard/plugins/graphdef';
import { expect } from 'vitest';
import { mismatch, parseRecorded } from '../oracle/recorded.js';

const FOLDER = fileURLToPath(new URL('../oracle/graphs/', import.meta.url));

export const RECORDED_GRAPHS = readdirSync(FOLDER).flatMap((file) => /^(.*)\.pb$/.exec(file)?.[1] ?? []);

export interface RecordedGraph {
  path: string;
  x: HostTensor<ValueType>;
  outputs: Record<string, HostTensor>;
}

export function recordedGraph(name: string): RecordedGraph {
  const { inputs, outputs } = parseRecorded(readFileSync(`${FOLDER}${name}.json`, 'utf8'));
  return { path: `${FOLDER}${name}.pb`, x: inputs['x:0'], outputs };
}

export async function hostTensor(tensor: Tensor): Promise<HostTensor> {
  return { dtype: tensor.dtype, shape: tensor.shape, data: await tensor.data() };
}

export async function expectOutputs(results: readonly Tensor[], outputs: Record<string, HostTensor>): Promise<void> {
  const got = await Promise.all(results.map(hostTensor));
  expect(got).toHaveLength(Object.keys(outputs).length);
  const faults = Object.entries(outputs).map(([name, want], i) => [name, mismatch(got[i], want)]);
  expect(faults.filter(([, fault]) => fault)).toEqual([]);
}

export const graphDef = wire.loadSchema('test')<wire.GraphDef>('GraphDef');

export function encode(nodes: readonly wire.NodeDef[], ...functions: wire.FunctionDef[]): Buffer {
  return graphDef.encode({ node: nodes, library: { function: functions }, versions: { producer: 2129 } });
}

export function node(
  name: string,
  op: string,
  input: string[] = [],
  attr: wire.AttrMap = {},
  device = '',
): wire.NodeDef {
  return { name, op, input, attr, device };
}

export function placeholder(name: string, shape?: number[], dtype: ValueType = 'float32'): wire.NodeDef {
  const stated = shape ? wire.encodeShape(shape) : { unknown_rank: true };
  return node(name, 'Placeholder', [], { dtype: { type: wire.encodeType(dtype) }, shape: { shape: stated } });
}

export function constant(name: string, tensor: wire.TensorProto, device = ''): wire.NodeDef {
  return node(name, 'Const', [], { dtype: { type: tensor.dtype }, value: { tensor } }, device);
}

export function floats(...float_val: number[]): wire.TensorProto {
  return { dtype: 1, tensor_shape: wire.encodeShape([float_val.length]), float_val };
}
