// Ops as requests. A call that repeats the last of its op is sent as little more than its tensors' ids.
import {
  checkValue,
  option,
  type Attrs,
  type DeviceOp,
  type DType,
  type InputSpec,
  type Shape,
  type TensorData,
} from '../../sdk/index.js';
import { DeviceProxy } from './proxy.js';
import type { CommandOptions } from './transport.js';

/**
 * The outputs' ids count up from `first`. Without `call`, it repeats the last call that had the same `slot`.
 * `donated` lists positions among the inputs, if there are any and the format `donates`.
 */
export type RunRequest<Call> = readonly [
  'run',
  slot: number,
  inputs: number[],
  first: number,
  call?: Call,
  donated?: number[],
];

/** With its value, for an input that the op reads from host memory. */
export type PackedSpec = readonly [DType, Shape, TensorData?];

export function packSpec({ dtype, shape, value }: InputSpec): PackedSpec {
  return value ? [dtype, shape, value] : [dtype, shape];
}

/** The id of a tensor, or 0 for an input that the op reads from host memory. */
export const idOf = ({ payload }: { readonly payload: number }): number => payload ?? 0;

/** The `count` ids from `first` on. */
export function idRange(first: number, count: number): number[] {
  const ids = new Array<number>(count);
  for (let i = 0; i < count; i++) ids[i] = first + i;
  return ids;
}

function donatedOf({ inputs }: DeviceOp<number>): number[] | undefined {
  let positions: number[] | undefined;
  for (let i = 0; i < inputs.length; i++) if (inputs[i].donated) (positions ??= []).push(i);
  return positions;
}

/** How one kind of device writes its calls. A `Variant` tells apart calls of one op that run different code. */
export interface CallFormat<Call, Variant> {
  /** All of a call but its tensors' ids. With `hasSameAttrs`, the other end has its attributes in the slot already. */
  describe(op: DeviceOp<number>, variant: Variant | undefined, hasSameAttrs: boolean): Call;
  /** Asked once for each op name. */
  optionsFor?(op: string): CommandOptions;
  /** Requests say which inputs are `donated`. */
  readonly donates?: boolean;
}

interface LastCall<Variant> {
  readonly slot: number;
  readonly options: CommandOptions | undefined;
  attrs: Attrs | undefined;
  outputs: unknown;
  variant: Variant | undefined;
}

/**
 * Sends the ops of one device. Both ends keep the last call of each op, so one that repeats it needs only its ids.
 * The dispatcher hands over the same `outputs` array for as long as the attributes, dtypes and shapes stay the same.
 */
export class CallMemo<Call, Variant = never> {
  readonly #proxy: DeviceProxy<RunRequest<Call>>;
  readonly #format: CallFormat<Call, Variant>;
  readonly #lastCalls = new Map<string, LastCall<Variant>>();

  constructor(proxy: DeviceProxy<RunRequest<Call>>, format: CallFormat<Call, Variant>) {
    checkValue(
      'CallMemo',
      'proxy',
      proxy,
      option.rule('a DeviceProxy', (value) => value instanceof DeviceProxy),
    );
    checkValue(
      'CallMemo',
      'format.describe',
      (format as { describe?: unknown } | undefined)?.describe,
      option.function,
    );
    this.#proxy = proxy;
    this.#format = format;
  }

  /** Returns the ids of the outputs. */
  run(op: DeviceOp<number>, variant?: Variant): number[] {
    const last = this.#lastCalls.get(op.name) ?? this.#add(op.name);
    const inputs = op.inputs.map(idOf);
    const first = this.#proxy.newIds(op.outputs.length);
    const donated = this.#format.donates ? donatedOf(op) : undefined;
    if (last.outputs === op.outputs && last.variant === variant) {
      this.#proxy.send(
        donated ? ['run', last.slot, inputs, first, undefined, donated] : ['run', last.slot, inputs, first],
        last.options,
      );
    } else {
      const call = this.#format.describe(op, variant, last.attrs === op.attrs);
      // Only structured clone keeps the shared terms of a fused expression shared.
      const options = op.fusion ? { ...last.options, transfer: [] } : last.options;
      this.#proxy.send(
        donated ? ['run', last.slot, inputs, first, call, donated] : ['run', last.slot, inputs, first, call],
        options,
      );
      last.attrs = op.attrs;
      last.outputs = op.outputs;
      last.variant = variant;
    }
    return idRange(first, op.outputs.length);
  }

  #add(name: string): LastCall<Variant> {
    const options = this.#format.optionsFor?.(name);
    const last = { slot: this.#proxy.newSlot(), options, attrs: undefined, outputs: undefined, variant: undefined };
    this.#lastCalls.set(name, last);
    return last;
  }
}
