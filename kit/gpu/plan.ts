// The plan for one op on a GPU, as plain data: dispatches over numbered buffers. A device prints them in its language.
import { isNarrow, type DType, type InputSpec, type OpSpec, type StatusError } from '../../sdk/index.js';
import { bytesOfType, Shader } from './shader.js';

/** How work is shared: among the threads of a workgroup, which suits GPUs, or in one thread's registers, which suits CPUs. */
export type Tiling = 'workgroup' | 'register';

/** What plans must know of the GPU and its language. */
export interface Target {
  /** For each dtype that it stores, the type of an element: `f32`, `f64`, `i32`, `i64`, `u32`, `u16` or `u8`. */
  readonly types: Readonly<Partial<Record<DType, string>>>;
  /** Its language has no type under 32 bits, so narrow elements are reached through the words that they share. */
  readonly wordsOnly?: boolean;
  /** Buffers in one shader. */
  readonly maxBuffers: number;
  /** Threads in one workgroup. A power of two, from 128 up. */
  readonly maxGroupSize: number;
  /** Neighbouring threads that `subgroupShuffleXor` reaches. 1 if there is no such function. */
  readonly subgroupSize: number;
  readonly tiling: Tiling;
}

/**
 * A tensor, or a temporary. Slots count the op's inputs, then its outputs, then the temporaries. An output that is
 * written over an input has that input's slot, and its own goes unused.
 */
export interface Value extends InputSpec {
  readonly slot: number;
  /** Only for a kernel that takes views: where it lies in the slot's tensor, in elements. */
  readonly view?: { readonly first: number; readonly strides: readonly number[] };
}

export interface Call extends OpSpec {
  readonly inputs: readonly Value[];
  readonly outputs: readonly Value[];
}

/**
 * One kernel and its sizes. Its statements are valid both in WGSL and, with `let`, `var` and the type names defined, in
 * C++. They never read or write outside a buffer, but may read element 0 of an empty one.
 */
export interface Dispatch {
  /** Statements know these as `b0`, `b1` and so on. */
  readonly buffers: readonly { readonly slot: number; readonly type: string; readonly access: Access }[];
  /** `P.p0`, `P.p1` and so on. */
  readonly uniforms: readonly { readonly type: string; readonly value: number | bigint }[];
  /** Arrays in workgroup memory: `w0`, `w1` and so on. Only `body` uses them. */
  readonly shared: readonly { readonly type: string; readonly length: number }[];
  /** `f0`, `f1` and so on, each as `(name: type, ...) -> type { statements }`. */
  readonly functions: readonly string[];
  /** What thread `lane` of workgroup `group` does. */
  readonly body: string;
  readonly groups: number;
  readonly groupSize: number;
  /** Roughly the operations in it. */
  readonly work: number;
}

export type Access = 'read' | 'write' | 'atomic';

/** Where a plan that checks its data leaves the outcome, for `Plan.faultOf`. One dispatch writes it. */
export const FAULT: Value = { slot: -1, dtype: 'int32', shape: [3] };

/** For each output, the index of the input that it is written over, if any. */
export type Overwrites = readonly (number | undefined)[];

export class Plan {
  readonly call: Call;
  readonly dispatches: Dispatch[] = [];
  /** The bytes of each temporary. */
  readonly temporaries: number[] = [];
  /** Builds the error, if the op checks its data. */
  refuse: ((position: number, value: number) => StatusError) | undefined;

  constructor(
    readonly target: Target,
    { name, attrs, inputs, outputs }: OpSpec,
    readonly overwrites: Overwrites = [],
  ) {
    const number = ({ dtype, shape, value }: InputSpec, slot: number): Value => ({ dtype, shape, value, slot });
    this.call = {
      name,
      attrs,
      inputs: inputs.map(number),
      outputs: outputs.map((output, i) => number(output, overwrites[i] ?? inputs.length + i)),
    };
  }

  shader(): Shader {
    return new Shader(this);
  }

  /** The type in which a thread holds an element. A narrow one is held as its bits. */
  typeOf(dtype: DType): string {
    return isNarrow(dtype) ? 'u32' : this.target.types[dtype]!;
  }

  /** A type to hold it in, through which every bit of an element survives. */
  bitsOf(dtype: DType): string {
    return dtype === 'float32' ? 'u32' : this.typeOf(dtype);
  }

  temporary(dtype: DType, shape: Value['shape'], type = this.target.types[dtype]!): Value {
    const { inputs, outputs } = this.call;
    const count = this.temporaries.push(shape.reduce((bytes, length) => bytes * length, bytesOfType(type)));
    return { dtype, shape, slot: inputs.length + outputs.length + count - 1 };
  }

  /** The error that the words of `FAULT` stand for, if any: a bad element's position plus 1, or 0, and the halves of its value. */
  faultOf([position, lower, upper]: Int32Array): StatusError | undefined {
    return position === 0 ? undefined : this.refuse!(position - 1, upper * 2 ** 32 + (lower >>> 0));
  }
}

export type Kernel = (plan: Plan, call: Call) => void;
export type KernelTable = Readonly<Record<string, Kernel>>;
