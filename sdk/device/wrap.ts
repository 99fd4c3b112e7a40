// Wrappers: custom devices that pass each op on to one other device.
import { isThenable } from '../async/future.js';
import type { Attrs } from '../ops/attrs.js';
import { checkOptions, option } from '../options.js';
import { show, StatusError } from '../status.js';
import type { TensorSpec } from '../values/shape.js';
import { isTensor, type Operand, type Tensor } from '../values/tensor.js';
import type { CustomDevice, CustomOp, DeviceHost, Eventually } from './contract.js';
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

/** Runs an op on the wrapped device. Outputs that the wrapper does not return are disposed for it. */
export type Next = (op: {
  readonly name: string;
  readonly inputs: readonly Operand[];
  readonly attrs?: Attrs;
}) => Tensor[];

export interface Wrapper<Methods = unknown> extends Pick<
  CustomDevice<never, Methods>,
  'name' | 'pin' | 'open' | 'methods' | 'dispose'
> {
  /** The device that it wraps. Default: `CPU:0`. */
  readonly over?: string | { readonly name: string };
  /** Returns the op's outputs, handed over. It runs outside all scopes. Default: `next(op)`. */
  execute?(op: WrappedOp, next: Next, host: DeviceHost): Eventually<readonly Tensor[]>;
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
  execute: option.function,
  onCopy: option.function,
  pin: option.function,
  open: option.function,
  methods: option.function,
  dispose: option.function,
};

/** A device that sees every op on its way to another. The SDK unwraps the inputs and wraps the outputs. */
export function wrapDevice<Methods = unknown>(wrapper: Wrapper<Methods>): CustomDevice<Wrapped, Methods> {
  checkOptions('wrapDevice', wrapper, MEMBERS);
  return defineDevice<Wrapped, Methods>({
    kind: 'custom',
    name: wrapper.name,
    over: wrapper.over ?? 'CPU:0',
    pin: wrapper.pin?.bind(wrapper),
    open: wrapper.open?.bind(wrapper),
    methods: wrapper.methods?.bind(wrapper),
    dispose: wrapper.dispose?.bind(wrapper),
    copyIn({ tensor, literal }, host) {
      wrapper.onCopy?.('in', tensor, host);
      return { inner: host.copy(tensor, host.over!, { literal }) };
    },
    copyOut({ inner }, _spec, host) {
      wrapper.onCopy?.('out', inner, host);
      return host.retain(inner);
    },
    execute: (op, host) => executeWrapped(wrapper, op, host),
    describe: ({ inner }) => inner,
    unwrap: ({ inner }) => inner,
    release: ({ inner }) => inner.dispose(),
  });
}

function executeWrapped(wrapper: Wrapper, op: CustomOp<Wrapped>, host: DeviceHost): Eventually<(Wrapped | Tensor)[]> {
  const inputs = op.inputs.map((input) => input.payload?.inner ?? input.tensor);
  const made: Tensor[] = [];
  const next: Next = (inner) => {
    const outputs = host.execute(inner?.name, inner?.inputs, inner?.attrs, host.over!);
    for (const output of outputs) made.push(output);
    return outputs;
  };
  const wrapAll = (outputs: readonly Tensor[]): (Wrapped | Tensor)[] => {
    if (!Array.isArray(outputs) || !outputs.every((output) => isTensor(output) && !output.disposed)) {
      const message = `it returned ${show(outputs)}. Return an array of live tensors, such as the result of next(op).`;
      throw new StatusError('INTERNAL', `${op.name} failed on ${wrapper.name} (execute): ${message}`);
    }
    const tensors: readonly Tensor[] = outputs;
    for (const output of tensors) if (!made.includes(output) && !inputs.includes(output)) made.push(output);
    return tensors.map((output) => wrap(host.retain(output), host));
  };
  const disposeMade = (): void => made.forEach((tensor) => tensor.dispose());

  let later = false;
  try {
    const call = { name: op.name, attrs: op.attrs, inputs, outputs: op.outputs, requested: op.requested };
    const result = wrapper.execute ? wrapper.execute(call, next, host) : next(call);
    if (!isThenable(result)) return wrapAll(result);
    later = true;
    return Promise.resolve(result).then(wrapAll).finally(disposeMade);
  } finally {
    if (!later) disposeMade();
  }
}

/** What has left a wrapped group, such as an unpacked part, stays bare: wrapped, its ops would go back to the group. */
function wrap(inner: Tensor, host: DeviceHost): Wrapped | Tensor {
  if (inner.device === host.over) return { inner };
  const components = host.componentsOf(host.over!);
  return components.length > 0 && host.componentsOf(inner.device) !== components ? inner : { inner };
}
