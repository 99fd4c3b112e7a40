// A model's known values: their copies on devices, and the arithmetic on them, which no device of the program sees.
import {
  ALL_TYPES,
  bytesOf,
  Context,
  defineDevice,
  holdsBits,
  runReference,
  sizeOf,
  StatusError,
  type HostTensor,
  type Tensor,
  type TensorData,
  type TensorSpec,
  type ValueType,
} from '../../../sdk/index.js';
import { Constant, Weights, type Stored } from '../../importer/index.js';
import { storedOf } from './graph.js';

/** A result may have this many elements, or as many as its inputs. A larger one is left to the device. */
const MAX_FOLDED_ELEMENTS = 1 << 16;
/** Reference kernels would take too long over these, unless they are small. */
const COSTLY = /MatMul|Conv[23]D|Depthwise|Pool|Einsum|Attention/;
const MAX_COSTLY_ELEMENTS = 1 << 12;
/** A larger result is computed again if a second device needs it, rather than kept in host memory. */
const MAX_HELD_BYTES = 1 << 16;

const elementsOf = (specs: readonly TensorSpec[]): number => specs.reduce((sum, { shape }) => sum + sizeOf(shape), 0);

interface Memo {
  readonly inputs: readonly Stored[];
  readonly results: readonly Stored[] | undefined;
}

export class Constants {
  /** Those that last as long as the model. The others depend on a run's shapes. */
  readonly kept = new Weights<Stored>();
  readonly #memos = new Map<object, Map<string, Memo>>();
  /** A context of its own, whose one device is the reference kernels. */
  #host!: Context;
  #limit = 0;

  static async create(): Promise<Constants> {
    const constants = new Constants();
    const device = defineDevice<TensorData>({
      name: 'CPU:0',
      dtypes: ALL_TYPES,
      copyIn: ({ data }) => data,
      copyOut: (data) => data,
      execute(op, host) {
        const isCostly = COSTLY.test(op.name) && elementsOf(op.inputs) > MAX_COSTLY_ELEMENTS;
        if (isCostly || op.outputs.some(({ shape }) => sizeOf(shape) > constants.#limit))
          throw new StatusError('RESOURCE_EXHAUSTED', 'it is too large to fold.');
        return runReference(
          host.record(op.name)!,
          op,
          op.inputs.map(({ payload }) => payload),
        );
      },
    });
    constants.#host = await Context.create(device);
    return constants;
  }

  keep(stored: Stored): Stored {
    if (!this.kept.has(stored)) this.kept.set(stored, new Constant(stored));
    return stored;
  }

  isHost(ctx: Context): boolean {
    return ctx === this.#host;
  }

  /** Whether `tensorOf` lends it. Otherwise its tensor belongs to the current `tidy`. */
  isKept(stored: Stored): boolean {
    return this.kept.has(stored);
  }

  /** On the scope's device. */
  tensorOf(ctx: Context, stored: Stored): Tensor {
    const constant = this.isHost(ctx) ? undefined : this.kept.get(stored);
    if (constant) return constant.on(ctx, ctx.currentDevice());
    const { dtype, shape, data } = stored.read();
    return ctx.tensor(data, { dtype: dtype as ValueType, shape, bits: holdsBits(dtype) });
  }

  /**
   * The results of `compute`, which reads only `inputs`, or undefined if it fails or is too large. Those of the first
   * call that `owner` makes with weights alone are kept under `key`.
   */
  fold(
    owner: object,
    key: string,
    inputs: readonly Stored[],
    compute: (ctx: Context) => readonly Tensor[],
  ): readonly Stored[] | undefined {
    const memo = this.#memos.get(owner)?.get(key);
    if (memo?.inputs.every((input, i) => input === inputs[i])) return memo.results;
    const evaluate = (): HostTensor[] => this.#evaluate(inputs, compute);
    let tensors: HostTensor[] | undefined;
    try {
      tensors = evaluate();
    } catch {
      // If the fault is the model's, the device reports it.
    }
    if (memo || !inputs.every((input) => this.kept.has(input))) return tensors?.map(storedOf);
    const results = tensors?.map((tensor, i) => this.keep(held(tensor, evaluate, i)));
    this.#memos.set(owner, (this.#memos.get(owner) ?? new Map<string, Memo>()).set(key, { inputs, results }));
    return results;
  }

  dispose(): void {
    this.kept.dispose();
    this.#memos.clear();
    void this.#host.close().catch(() => undefined);
  }

  #evaluate(inputs: readonly Stored[], compute: (ctx: Context) => readonly Tensor[]): HostTensor[] {
    const outer = this.#limit;
    this.#limit = Math.max(MAX_FOLDED_ELEMENTS, elementsOf(inputs.map(({ spec }) => spec)));
    try {
      let results!: HostTensor[];
      this.#host.tidy(() => {
        results = compute(this.#host).map((x) => ({
          dtype: x.dtype,
          shape: x.shape,
          data: x.dataSync({ bits: true }),
        }));
      });
      return results;
    } finally {
      this.#limit = outer;
    }
  }
}

function held(tensor: HostTensor, evaluate: () => HostTensor[], index: number): Stored {
  if (bytesOf(tensor) <= MAX_HELD_BYTES) return storedOf(tensor);
  const weak = new WeakRef(tensor);
  return { spec: { dtype: tensor.dtype, shape: tensor.shape }, read: () => weak.deref() ?? evaluate()[index] };
}
