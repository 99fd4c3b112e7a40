// The form in which one of our ops is written in TF.js's kernels, and how that becomes a device's kernel.
import {
  intsOf,
  sizeOf,
  type DeviceOp,
  type Kernel,
  type OpSpec,
  type Support,
  type ValueType,
} from '../../../sdk/index.js';
import { valuesAs, type Info } from '../library.js';
import type { Instance, Payload } from './instance.js';

/** One op's run. All that it makes is freed afterwards, except its results. */
export interface Steps {
  readonly op: DeviceOp<Payload>;
  readonly backend: string;
  /** The op's inputs. */
  readonly x: readonly Info[];
  /** The values of a host input. */
  readonly ints: (index: number) => number[];
  readonly run: (kernel: string, inputs: object, attrs?: object) => Info;
  readonly runAll: (kernel: string, inputs: object, attrs?: object) => Info[];
  readonly constant: (dtype: Info['dtype'], shape: number[], values: ArrayLike<number>) => Info;
  /** Blocks. */
  readonly read: (indices: Info) => Int32Array;
}

export interface Translation {
  /** The kernels that the backend must have. */
  readonly needs: readonly string[];
  readonly dtypes: readonly ValueType[];
  readonly make: (steps: Steps) => Info | Info[];
  readonly supports?: (op: OpSpec, backend: string) => Support;
}

export type Translations = Readonly<Record<string, Translation>>;

/** The kernels of a device, for those ops that the backend has all the kernels for. */
export function kernelsFor(instance: Instance, table: Translations): Record<string, Kernel<Payload>> {
  const available = Object.entries(table).filter(([, { needs }]) => needs.every((name) => instance.has(name)));
  return Object.fromEntries(
    available.map(([name, { dtypes, supports, make }]): [string, Kernel<Payload>] => [
      name,
      {
        dtypes,
        supports: (op) => refusalOf(op) ?? supports?.(op, instance.name),
        run: (op) => runSteps(instance, op, make),
      },
    ]),
  );
}

function refusalOf({ inputs, outputs }: OpSpec): string | undefined {
  const tensors = [...inputs.filter(({ value }) => !value), ...outputs];
  if (tensors.some(({ shape }) => sizeOf(shape) === 0)) return "TF.js's kernels differ on empty tensors";
  return tensors.some(({ shape }) => shape.length > 6) ? 'TF.js takes at most 6 axes' : undefined;
}

function runSteps(instance: Instance, op: DeviceOp<Payload>, make: Translation['make']): Payload[] {
  const made = new Set<Info>();
  const runAll: Steps['runAll'] = (kernel, inputs, attrs = {}) =>
    instance.run(kernel, inputs, attrs).map(({ dataId, dtype, shape }) => keep({ dataId, dtype, shape }));
  const keep = (info: Info): Info => (made.add(info), info);
  try {
    const results = make({
      op,
      backend: instance.name,
      x: op.inputs.map(({ payload, dtype, shape }) => ({ dataId: payload?.dataId, dtype, shape: [...shape] }) as Info),
      ints: (index) => intsOf(op.inputs[index]),
      run: (kernel, inputs, attrs) => runAll(kernel, inputs, attrs)[0],
      runAll,
      constant(dtype, shape, values) {
        const data = valuesAs(dtype, values) as Float32Array;
        return keep({ ...instance.write({ dtype: dtype as ValueType, shape, data }), dtype, shape });
      },
      read: (indices) => instance.readSync(indices) as Int32Array,
    });
    return [results].flat().map((result) => (made.delete(result), { dataId: result.dataId }));
  } finally {
    for (const info of made) instance.release(info);
  }
}
