// Wrappers: custom devices that pass each op on to one other device.
import { isThenable, onRejection } from '../base/async/future.js';
import { ALL_TYPES } from '../base/dtype.js';
import { shortName } from '../base/names.js';
import { checkOptions, option } from '../base/options.js';
import type { TensorSpec } from '../base/shape.js';
import { show, StatusError } from '../base/status.js';
import type { Attrs } from '../contract/attrs.js';
import type { CustomDevice, CustomOp, DeviceHost, Eventually, RunNode } from '../contract/device.js';
import type { Graph } from '../contract/graph.js';
import { isTensor, type Operand, type Tensor } from '../contract/tensor.js';
import { defineDevice } from './define.js';

export interface WrappedOp {
  readonly name: string;
  readonly attrs: Attrs;
  /** Unwrapped and borrowed. */
  readonly inputs: readonly Tensor[];
  /** Undefined when they depend on the parts of a parallel tensor. */
  readonly outputs: readonly TensorSpec[] | undefined;
  /** The full name that the scope asked for. Empty outside any scope. */
  readonly requested: string;
}

/** Runs an op on the wrapped device. Its type attributes follow its inputs, if their dtypes were changed. Outputs that the wrapper does not return are disposed for it. */
export type Next = (op: {
  readonly name: string;
  readonly inputs: readonly Operand[];
  readonly attrs?: Attrs;
}) => Tensor[];

/** Borrows unwrapped inputs, and hands over the outputs. */
export type RunGraph = (inputs: readonly Tensor[]) => Tensor[];

export interface Wrapper<Methods = unknown> extends Pick<
  CustomDevice<never, Methods>,
  'name' | 'dtypes' | 'pin' | 'open' | 'methods' | 'dispose'
> {
  /** The device that it wraps. Default: `CPU:0`. */
  readonly over?: string | { readonly name: string };
  /** Returns the op's outputs, handed over. It runs outside all scopes but the caller's `tidy`. Default: `next(op)`. */
  execute?(op: WrappedOp, next: Next, host: DeviceHost): Eventually<readonly Tensor[]>;
  /**
   * Takes each stretch of a traced function whole, so that the wrapped device can fuse it; `execute` then sees none of
   * its ops. Called once per graph, it returns what runs on each call. `next` runs the stretch below.
   */
  compile?(
    graph: Graph,
    next: RunGraph,
    host: DeviceHost,
  ): (inputs: readonly Tensor[]) => Eventually<readonly Tensor[]>;
  /**
   * `execute` does nothing but issue ops, and keeps no tensor. All that it makes is then freed after each op, and under
   * `ctx.fn` it is called only while tracing, so that the wrapped device compiles and fuses what it issued.
   */
  readonly traceable?: boolean;
  /** Whether the standard composite ops come whole, not in pieces. Default: only without `execute` and `compile`. */
  readonly takesComposites?: boolean;
  /** Told of each tensor, unwrapped and borrowed, that is copied onto or off the wrapper. */
  onCopy?(direction: 'in' | 'out', tensor: Tensor, host: DeviceHost): void;
}

/** A wrapper's payload. */
export interface Wrapped {
  readonly inner: Tensor;
}

const MEMBERS = {
  name: option.required(option.string),
  over: option.device,
  dtypes: option.array,
  execute: option.function,
  compile: option.function,
  takesComposites: option.boolean,
  traceable: option.boolean,
  onCopy: option.function,
  pin: option.function,
  open: option.function,
  methods: option.function,
  dispose: option.function,
};

/** A device that sees every op on its way to another. The SDK unwraps the inputs and wraps the outputs. */
export function wrapDevice<Methods = unknown>(wrapper: Wrapper<Methods>): CustomDevice<Wrapped, Methods> {
  checkOptions('wrapDevice', wrapper, MEMBERS);
  const handler = wrapper.traceable && wrapper.execute ? { execute: tidied(wrapper) } : wrapper;
  return defineDevice<Wrapped, Methods>({
    kind: 'custom',
    name: wrapper.name,
    over: wrapper.over ?? 'CPU:0',
    // One that looks at no op or tensor cannot be surprised by a dtype.
    dtypes:
      wrapper.dtypes ?? (wrapper.execute || wrapper.compile || wrapper.onCopy || wrapper.pin ? undefined : ALL_TYPES),
    takesComposites: wrapper.takesComposites ?? !(wrapper.execute || wrapper.compile),
    pin: wrapper.pin?.bind(wrapper),
    open: wrapper.open?.bind(wrapper),
    methods: wrapper.methods?.bind(wrapper),
    dispose: wrapper.dispose?.bind(wrapper),
    copyIn({ tensor, literal }, host) {
      tellOfCopy(wrapper, 'in', tensor, host);
      return { inner: host.copy(tensor, host.over!, { literal }) };
    },
    copyOut({ inner }, _spec, host) {
      tellOfCopy(wrapper, 'out', inner, host);
      return host.retain(inner);
    },
    execute: (op, host) => executeWrapped(handler, op, host),
    compile: wrapper.compile || wrapper.traceable ? (graph, host) => compileWrapped(wrapper, graph, host) : undefined,
    describe: ({ inner }) => inner,
    unwrap: ({ inner }) => inner,
    release: ({ inner }) => inner.dispose(),
  });
}

/** The wrapper's `execute`, with the typed op functions on the wrapped device, and freeing what they make. */
function tidied(wrapper: Wrapper): NonNullable<Wrapper['execute']> {
  return (op, next, host) =>
    host.context.tidy(() => host.context.device(host.over!, () => wrapper.execute!(op, next, host)));
}

/** `attrs`, without those that only repeat the dtype which an input had before the wrapper changed it. */
function retyped(host: DeviceHost, op: WrappedOp, { name, inputs, attrs }: Parameters<Next>[0]): Attrs | undefined {
  if (!attrs || inputs === op.inputs || name !== op.name || !Array.isArray(inputs)) return attrs;
  if (!inputs.some((input, i) => isTensor(input) && input.dtype !== op.inputs[i]?.dtype)) return attrs;
  const implied = host.record(name)!.inputs.map(({ type }) => type);
  return Object.fromEntries(
    Object.entries(attrs).filter(([key, value]) => !implied.includes(key) || value !== op.attrs[key]),
  );
}

function tellOfCopy(wrapper: Wrapper, direction: 'in' | 'out', tensor: Tensor, host: DeviceHost): void {
  onRejection(wrapper.onCopy?.(direction, tensor, host), (thrown) => host.fail('Copy', thrown, 'onCopy'));
}

/** One op while a wrapper handles it. It keeps what the wrapper makes, to free that when the op is over. */
class Passage {
  #made: readonly Tensor[] = NO_TENSORS;

  constructor(
    readonly host: DeviceHost,
    readonly op: WrappedOp,
  ) {}

  readonly next: Next = (inner) => {
    const { host, op } = this;
    const outputs = host.execute(inner?.name, inner?.inputs, inner && retyped(host, op, inner), host.over!);
    this.#made = this.#made.length === 0 && outputs.length === 1 ? [outputs[0]] : this.#made.concat(outputs);
    return outputs;
  };

  wrapAll(outputs: readonly Tensor[]): (Wrapped | Tensor)[] {
    const { host, op } = this;
    const list: unknown = outputs;
    if (!Array.isArray(list) || !outputs.every(isLiveTensor)) {
      const message = `it returned ${show(outputs)}. Return an array of live tensors, such as the result of next(op).`;
      throw new StatusError('INTERNAL', `${op.name} failed on ${shortName(host.name)} (execute): ${message}`);
    }
    const wrapped = new Array<Wrapped | Tensor>(outputs.length);
    if (outputs.length === 1 && this.#made.length === 1 && outputs[0] === this.#made[0]) {
      this.#made = NO_TENSORS;
      wrapped[0] = wrap(outputs[0], host);
      return wrapped;
    }
    const borrowed = new Set(op.inputs);
    // One that is listed twice is disposed twice, which does no harm.
    this.#made = this.#made.concat(outputs.filter((output) => !borrowed.has(output)));
    for (let i = 0; i < outputs.length; i++) wrapped[i] = wrap(host.retain(outputs[i]), host);
    return wrapped;
  }

  async wrapLater(outputs: PromiseLike<readonly Tensor[]>): Promise<(Wrapped | Tensor)[]> {
    try {
      return this.wrapAll(await outputs);
    } finally {
      this.end();
    }
  }

  end(): void {
    for (let i = 0; i < this.#made.length; i++) this.#made[i].dispose();
  }
}

const NO_TENSORS: readonly Tensor[] = [];

function isLiveTensor(value: unknown): boolean {
  return isTensor(value) && !value.disposed;
}

function compileWrapped(
  wrapper: Wrapper,
  graph: Graph,
  host: DeviceHost,
): ReturnType<NonNullable<CustomDevice<Wrapped>['compile']>> {
  const runNode: RunNode = ({ name, attrs, outputs }, inputs) => {
    const passage = new Passage(host, { name, attrs, inputs, outputs, requested: host.name });
    try {
      const results = passage.wrapAll(tidied(wrapper)(passage.op, passage.next, host) as Tensor[]);
      return results.map((result) => (isTensor(result) ? result : result.inner));
    } finally {
      passage.end();
    }
  };
  const below = host.compile(graph, host.over!, wrapper.traceable && wrapper.execute ? runNode : undefined);
  const run = wrapper.compile ? wrapper.compile(graph, below, host) : below;
  if (typeof run !== 'function') {
    onRejection(run, () => undefined);
    const message = `it returned ${show(run)}. Return a function of the inputs, such as next, at once.`;
    throw new StatusError('INTERNAL', `compile failed on ${shortName(host.name)}: ${message}`);
  }
  return {
    run: (op) => executeWrapped({ execute: ({ inputs }) => run(inputs) }, op, host),
    dispose: () => below.dispose(),
  };
}

function executeWrapped(
  wrapper: Pick<Wrapper, 'execute'>,
  op: CustomOp<Wrapped>,
  host: DeviceHost,
): Eventually<(Wrapped | Tensor)[]> {
  const inputs = new Array<Tensor>(op.inputs.length);
  for (let i = 0; i < inputs.length; i++) inputs[i] = op.inputs[i].payload?.inner ?? op.inputs[i].tensor;
  const passage = new Passage(host, {
    name: op.name,
    attrs: op.attrs,
    inputs,
    outputs: op.outputs,
    requested: op.requested,
  });
  let result: Eventually<readonly Tensor[]> | undefined;
  try {
    result = wrapper.execute ? wrapper.execute(passage.op, passage.next, host) : passage.next(passage.op);
    return isThenable(result) ? passage.wrapLater(result) : passage.wrapAll(result);
  } finally {
    if (!isThenable(result)) passage.end();
  }
}

/** What has left a wrapped group, such as an unpacked part, stays bare: wrapped, its ops would go back to the group. */
function wrap(inner: Tensor, host: DeviceHost): Wrapped | Tensor {
  if (inner.device === host.over) return { inner };
  const components = host.componentsOf(host.over!);
  return components.length > 0 && host.componentsOf(inner.device) !== components ? inner : { inner };
}
