// The way of a TF.js kernel: find its device, bring its inputs there, and run its ops, or else forward it.
import { LruCache } from '../../../kit/index.js';
import {
  sameShape,
  sizeOf,
  StatusError,
  type Context,
  type CurrentDevice,
  type DeviceRef,
  type Tensor,
  type TracedFunction,
} from '../../../sdk/index.js';
import { cast, reshape } from '../../../sdk/ops/index.js';
import { MAPPINGS, VIEWS } from '../kernels/index.js';
import type { Inputs, Mapping, Surroundings } from '../kernels/mapping.js';
import { privateCpu, type Info, type Library } from '../library.js';
import { batchInputOf, layoutFor, needsSplit, type BatchSplit } from './batches.js';
import { isHostMemory, isPlaceable } from './contents.js';
import { checkLengths, forward, type KernelCall } from './forward.js';
import { Tally } from './report.js';
import type { Storage } from './storage.js';

/** Kinds of fused call that stay compiled. Large models have a few hundred. */
const MAX_FUNCTIONS = 1024;

type Spec = Pick<Info, 'dtype' | 'shape'>;
type Given = Readonly<Record<string, Info | null | undefined>>;
type Outputs = Tensor | readonly Tensor[];

export interface RunnerOptions {
  readonly device?: DeviceRef;
  readonly forward: boolean;
}

export class Runner {
  readonly tally = new Tally();
  /** One for each kind of call, since a single `ctx.fn` would take a model's many layers for a mistake. */
  readonly #functions = new LruCache<string, TracedFunction<[Inputs, unknown], Outputs>>(MAX_FUNCTIONS, (f) =>
    f.dispose(),
  );
  readonly #cpuFactory: () => unknown;
  #split: BatchSplit | undefined;
  /** Where kernels run outside any scope. */
  #device: DeviceRef | undefined;

  constructor(
    readonly tf: Library,
    readonly ctx: Context,
    readonly options: RunnerOptions,
  ) {
    this.#cpuFactory = tf.findBackendFactory('cpu');
    this.#device = options.device;
  }

  /** Kernels go to the mesh, through the device of the options if that is a wrapper over it. */
  distribute(split: BatchSplit | undefined): void {
    const { ctx } = this;
    const { device } = this.options;
    const componentsOf = (of: DeviceRef): readonly string[] => ctx.device(of, () => ctx.currentDevice().components);
    const components = split && componentsOf(split.mesh);
    this.#device = split && (device === undefined || componentsOf(device) !== components) ? split.mesh : device;
    this.#split = split;
  }

  run(storage: Storage, kernel: string, call: KernelCall): Info | Info[] {
    const result = this.#view(storage, kernel, call) ?? this.#map(storage, kernel, call);
    if (typeof result === 'string') return this.#forward(storage, kernel, call, result);
    this.tally.mapped(kernel);
    return result;
  }

  /** Runs `fn` on the device for kernels, and outside the program's `tidy` and tapes: TF.js frees what it is given. */
  placed<T>(fn: (device: CurrentDevice) => T): T {
    const { ctx } = this;
    const chosen = this.#device;
    const current = ctx.currentDevice();
    const device = current.requested || chosen === undefined ? current : ctx.device(chosen, () => ctx.currentDevice());
    return ctx.detached(() => fn(device));
  }

  /** Frees the compiled kernels. */
  clear(): void {
    this.#functions.clear();
  }

  /** TF.js's gradients count on a view having its input's data id. */
  #view(storage: Storage, kernel: string, { inputs, attrs }: KernelCall): Info | undefined {
    const shapeOf = VIEWS.get(kernel);
    if (!shapeOf) return undefined;
    const input = (inputs.x ?? inputs.input)!;
    const shape = shapeOf(input, attrs as never, this.tf);
    if (!shape) return undefined;
    checkLengths(kernel, [input], shape);
    storage.incRef(input.dataId);
    return { dataId: input.dataId, dtype: input.dtype, shape };
  }

  /** The outputs, or why the kernel must be forwarded. */
  #map(storage: Storage, kernel: string, { inputs, attrs }: KernelCall): Info | Info[] | string {
    const mapping = MAPPINGS.get(kernel);
    if (!mapping) return 'no op corresponds to it';
    const given = (inputs ?? {}) as Given;
    let elements = 0;
    for (const name in given) {
      const input = given[name];
      if (!input) continue;
      if (!isPlaceable(input.dtype)) return `${input.dtype} tensors stay on the host`;
      elements += sizeOf(input.shape);
    }
    return this.placed((device) => {
      const { ctx } = this;
      if (elements < (mapping.forwardsBelow ?? 0) && this.options.forward && isHostMemory(device.name))
        return 'that is quicker for so few elements';
      const tensors: Record<string, Tensor> = {};
      for (const name in given) {
        const input = given[name];
        if (input) tensors[name] = storage.get(input.dataId).on(ctx, device, input.shape);
      }
      using batch = this.#splitBatch(kernel, attrs, given, tensors, device);
      if (batch) tensors[batchInputOf(kernel, attrs)!] = batch;
      const compute = (): Outputs =>
        elements >= (mapping.fusesFrom ?? Infinity)
          ? this.#compiled(kernel, mapping, given, attrs)(tensors, attrs)
          : ctx.tidy(() => this.#opByOp(storage, mapping, given, tensors, attrs), { spareDevices: true });
      let outputs: Outputs;
      try {
        outputs = device.requested ? ctx.device(device, compute) : compute();
      } catch (error) {
        if (isRefusal(error)) return error.message;
        throw error;
      }
      const adopt = (output: Tensor): Info => storage.adopt(output, device);
      return 'dtype' in outputs ? adopt(outputs) : outputs.map(adopt);
    });
  }

  #splitBatch(
    kernel: string,
    attrs: unknown,
    given: Given,
    tensors: Inputs,
    device: CurrentDevice,
  ): Tensor | undefined {
    const [{ ctx }, split] = [this, this.#split];
    const name = split && batchInputOf(kernel, attrs);
    if (!split || !name || !needsSplit(split, tensors[name])) return undefined;
    const input = given[name]!;
    const distribute = (): Tensor =>
      split.mesh.distribute(conformed(tensors[name], input), layoutFor(split, input.shape));
    return ctx.tidy(() => ctx.device(device, distribute), { spareDevices: true });
  }

  #opByOp(storage: Storage, mapping: Mapping, given: Given, borrowed: Inputs, attrs: unknown): Outputs {
    const outputs = mapping(allConformed(borrowed, given), attrs as never, {
      ctx: this.ctx,
      tf: this.tf,
      known: (name) => storage.get(given[name]!.dataId).known as Int32Array | undefined,
      read: (name) => storage.readSync(given[name]!.dataId) as Float32Array,
    });
    const own = (output: Tensor): Tensor =>
      Object.values(borrowed).includes(output) ? output.to(output.device) : output;
    return 'dtype' in outputs ? own(outputs) : outputs.map(own);
  }

  #compiled(
    kernel: string,
    mapping: Mapping,
    given: Given,
    attrs: unknown,
  ): (borrowed: Inputs, attrs: unknown) => Outputs {
    const functions = this.#functions;
    let key = kernel + JSON.stringify(attrs);
    for (const name in given) key += ` ${name} ${given[name]?.dtype} ${given[name]?.shape.join()}`;
    return functions.get(key) ?? functions.set(key, this.#compile(mapping, given));
  }

  /** The attributes are an argument, since JSON does not tell all numbers apart. */
  #compile(mapping: Mapping, given: Given): TracedFunction<[Inputs, unknown], Outputs> {
    const surroundings = { ctx: this.ctx, tf: this.tf } as Surroundings;
    const specs = Object.fromEntries(
      Object.entries(given).map(([name, input]) => [name, input && { dtype: input.dtype, shape: [...input.shape] }]),
    );
    return this.ctx.fn((borrowed, attrs) => mapping(allConformed(borrowed, specs), attrs as never, surroundings));
  }

  #forward(storage: Storage, kernel: string, call: KernelCall, reason: string): Info | Info[] {
    if (!this.options.forward) {
      const remedy = "Leave out forward: false to run it on TF.js's CPU backend.";
      throw new StatusError('UNIMPLEMENTED', `TF.js's ${kernel} cannot run on the context (${reason}). ${remedy}`);
    }
    const result = forward(storage, privateCpu(this.#cpuFactory), this.tf.getKernel(kernel, 'cpu'), call);
    this.tally.forwarded(kernel, reason);
    return result;
  }
}

/** One data id serves a tensor's reshapes, and also its widening casts if TF.js's CPU backend made them. */
export function conformed(tensor: Tensor, { dtype, shape }: Spec): Tensor {
  const typed = tensor.dtype === dtype ? tensor : cast(tensor, dtype as 'float32');
  return sameShape(typed.shape, shape) ? typed : reshape(typed, shape);
}

function allConformed(tensors: Inputs, specs: Readonly<Record<string, Spec | null | undefined>>): Inputs {
  const inputs: Record<string, Tensor> = {};
  for (const name in tensors) inputs[name] = conformed(tensors[name], specs[name]!);
  return inputs;
}

/**
 * Whether the ops do not take this call, so that TF.js must compute it or give its own error. What a device or the
 * placement objects to is for the program to see.
 */
function isRefusal(error: unknown): error is StatusError {
  if (!(error instanceof StatusError) || error.device !== undefined || error.hook !== undefined) return false;
  return error.code === 'INVALID_ARGUMENT' || error.code === 'UNIMPLEMENTED';
}
