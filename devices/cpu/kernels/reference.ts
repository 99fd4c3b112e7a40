// An op's reference kernel, working in the device's memory. Threads share out the leading axes that it does not mix.
import {
  bytesOf,
  expr,
  intsOf,
  runReference,
  sameShape,
  sizeOf,
  type NumericData,
  type OpSpec,
  type Shape,
} from '../../../sdk/index.js';
import { linesUp, type CpuKernel, type KernelCall, type Located } from '../kernel.js';
import type { Machine } from '../machine.js';

const NS_PER_STEP = 10;
/** A smaller call runs on one thread, without a search for axes to share out. */
const MIN_SHARED_ELEMENTS = 1024;
/** Elementwise, though for some dtypes they have no scalar form. */
const ELEMENTWISE = new Set(['FloorDiv', 'FloorMod', 'Pow']);

type AxisCount = (op: OpSpec) => number;

const beforeLastAxis: AxisCount = ({ inputs }) => inputs[0].shape.length - 1;
const beforeGivenAxes: AxisCount = ({ inputs: [{ shape }, axes] }) =>
  Math.min(shape.length, ...intsOf(axes).map((axis) => (axis < 0 ? axis + shape.length : axis)));
const each = (names: string[], count: AxisCount) => names.map((name) => [name, count] as const);

/** By op, how many leading axes its inputs and outputs have in common, with nothing passing along them. */
const BATCH_AXES = new Map([
  ...each(['Cumsum', 'Sum', 'Mean', 'Prod', 'Max', 'Min', 'ArgMax', 'ArgMin'], beforeGivenAxes),
  ...each(['TopKV2', 'Softmax', 'LogSoftmax'], beforeLastAxis),
  ...each(['MaxPool', 'MaxPoolGrad', 'MaxPoolGradGrad', 'AvgPool'], () => 1),
]);

function isElementwise({ name, record, inputs, attrs }: KernelCall): boolean {
  if (record.source || inputs.some(({ value }) => value)) return false;
  const terms = inputs.map(({ dtype }, index) => expr.input(index, dtype));
  return ELEMENTWISE.has(name) || record.scalar?.(terms, attrs) !== undefined;
}

/** The first `axes` of `rank` axes, once `shape` is broadcast to that rank. */
function leading(shape: Shape, rank: number, axes: number): Shape {
  return Array.from({ length: axes }, (_, axis) => shape[axis - rank + shape.length] ?? 1);
}

/** The lengths of the axes to share out. Each input has all of them, or is broadcast along all. */
function batchOf(call: KernelCall): Shape {
  const [{ shape }] = call.outputs;
  const count = BATCH_AXES.get(call.name);
  if (count) return shape.slice(0, count(call));
  for (let axes = isElementwise(call) ? shape.length : 0; axes > 0; axes--) {
    const batch = shape.slice(0, axes);
    const lengths = call.inputs.map((input) => leading(input.shape, shape.length, axes));
    if (lengths.every((own) => sameShape(own, batch) || sizeOf(own) === 1)) return batch;
  }
  return [];
}

/** The same call on members `begin` to `end` of the batch. Ranks stay, so that axes keep their numbers. */
function partOf(call: KernelCall, batch: Shape, begin: number, end: number): KernelCall {
  const rank = Math.max(call.inputs[0].shape.length, call.outputs[0].shape.length);
  const cut = <T extends Located>(tensor: T, axes: number): T => ({
    ...tensor,
    shape: tensor.shape.map((length, axis) => (axis < axes - 1 ? 1 : axis < axes ? end - begin : length)),
    address: tensor.address + begin * (bytesOf(tensor) / sizeOf(batch)),
  });
  const inputs = call.inputs.map((input) =>
    input.value || sizeOf(leading(input.shape, rank, batch.length)) === 1
      ? input
      : cut(input, batch.length - rank + input.shape.length),
  );
  return { ...call, inputs, outputs: call.outputs.map((output) => cut(output, batch.length)) };
}

function run(call: KernelCall, machine: Machine): void {
  const data = call.inputs.map(
    ({ dtype, shape, address, value }) => value ?? machine.view(dtype, address, sizeOf(shape)),
  );
  runReference(call.record, call, data).forEach((result, i) => {
    const { dtype, address } = call.outputs[i];
    (machine.view(dtype, address, result.length) as Float32Array).set(result as NumericData as Float32Array);
  });
}

export const REFERENCE_KERNEL: CpuKernel = {
  cost({ inputs, outputs }) {
    const sizes = [...inputs.filter(({ value }) => !value), ...outputs].map(({ shape }) => sizeOf(shape));
    // For a product such as matmul, the root of the three sizes is the number of multiplications.
    const products = sizes.length === 3 ? Math.sqrt(sizes[0] * sizes[1] * sizes[2]) : 0;
    return NS_PER_STEP * sizes.reduce((sum, size) => sum + size, products);
  },
  // The updates of an int64 variable. A result is complete before it is written.
  overwrites: (op, input) => (op.name === 'AddV2' || op.name === 'Sub') && linesUp(op, input),
  plan(call, machine) {
    const isLarge = call.inputs.some(({ shape }) => sizeOf(shape) >= MIN_SHARED_ELEMENTS);
    const batch = isLarge && call.outputs.length > 0 ? batchOf(call) : [];
    const units = Math.max(1, sizeOf(batch));
    return [{ units, run: (begin, end) => run(end - begin < units ? partOf(call, batch, begin, end) : call, machine) }];
  },
};
