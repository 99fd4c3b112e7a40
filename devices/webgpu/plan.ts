// What one op comes to on the GPU, as plain data: dispatches over numbered buffers.
import type { InputSpec, OpSpec, StatusError } from '../../sdk/index.js';
import { Shader } from './wgsl/shader.js';

/** How matrix products are tiled: through workgroup memory, which suits GPUs, or in registers, which suits CPUs. */
export type Tiling = 'workgroup' | 'register';

/** What kernels must know of the adapter. */
export interface Target {
  /** Workgroups in one dimension of a dispatch. */
  readonly maxGroups: number;
  /** Storage buffers in one shader. */
  readonly maxBuffers: number;
  readonly tiling: Tiling;
}

/** A tensor, or a temporary. Slots count the op's inputs, then its outputs, then the temporaries. */
export interface Value extends InputSpec {
  readonly slot: number;
}

export interface Call extends OpSpec {
  readonly inputs: readonly Value[];
  readonly outputs: readonly Value[];
}

export interface Dispatch {
  /** Without the library's functions. */
  readonly source: string;
  readonly slots: readonly number[];
  /** `r` or `w` for each slot. */
  readonly access: string;
  readonly uniforms: Uint32Array;
  readonly grid: readonly [number, number];
  /** Roughly the operations in it. */
  readonly work: number;
}

/** Two words, zero at first, that are read back: the complement of the first bad element's position, and its value. */
export const FAULT: Value = { slot: -1, dtype: 'int32', shape: [2] };

export class Plan {
  readonly call: Call;
  readonly dispatches: Dispatch[] = [];
  /** The bytes of each temporary. */
  readonly temporaries: number[] = [];
  /** Words the fault, if the op checks its data. */
  refuse: ((position: number, value: number) => StatusError) | undefined;

  constructor(
    readonly target: Target,
    { name, attrs, inputs, outputs }: OpSpec,
  ) {
    const number = ({ dtype, shape, value }: InputSpec, slot: number): Value => ({ dtype, shape, value, slot });
    this.call = {
      name,
      attrs,
      inputs: inputs.map(number),
      outputs: outputs.map((output, i) => number(output, inputs.length + i)),
    };
  }

  shader(): Shader {
    return new Shader(this);
  }

  /** @param words Of four bytes, in each element. */
  temporary(dtype: Value['dtype'], shape: Value['shape'], words = 1): Value {
    const { inputs, outputs } = this.call;
    const count = this.temporaries.push(shape.reduce((bytes, length) => bytes * length, 4 * words));
    return { dtype, shape, slot: inputs.length + outputs.length + count - 1 };
  }
}

export type Kernel = (plan: Plan, call: Call) => void;
export type KernelTable = Readonly<Record<string, Kernel>>;
