// Ops that only the server knows. Each is dispatched as two ops, since its outputs' shapes are unknown until it has run.
import type * as wire from '../../formats/tensorflow/index.js';
import {
  ALL_TYPES,
  attr,
  checkOptions,
  checkValue,
  defineOp,
  invalid,
  option,
  sameShape,
  StatusError,
  statusOf,
  type AttrDef,
  type Context,
  type DeviceRef,
  type DType,
  type Operand,
  type Shape,
  type Tensor,
  type ValueType,
} from '../../sdk/index.js';
import { encodeGiven, type RemoteAttr } from './attrs.js';

export interface ExecuteOptions {
  /** The dtype of each output, with lists flattened. */
  readonly outputs: readonly ValueType[];
  /** By TensorFlow's names. Leave out defaults, and the types that inputs settle unless they are a list's. */
  readonly attrs?: Readonly<Record<string, RemoteAttr | undefined>>;
  /** As if inside `ctx.device(device, ...)`. */
  readonly device?: DeviceRef;
}

interface Request {
  readonly attrs: wire.AttrMap;
  /** The outputs' shapes, from each device that has run the op. */
  readonly shapes: PromiseLike<Shape[]>[];
}

const anyTypes: AttrDef<readonly DType[]> = { kind: 'types', allowed: ALL_TYPES, check: (value) => value as DType[] };

/** Runs the op. The first output is a token that is ready when it has. The rest are placeholders for its outputs. */
export const REMOTE_OP = defineOp({
  name: 'RemoteOp',
  inputs: [{ name: 'inputs', type: 'Tin' }],
  attrs: { op: attr.string(), request: attr.int(), Tin: anyTypes, Tout: anyTypes },
  infer: ({ attrs }) => [{ dtype: 'bool', shape: [] }, ...attrs.Tout.map((dtype) => ({ dtype, shape: [0] }))],
});

/** Turns a placeholder from `REMOTE_OP` into a tensor of the shape that the server reported. */
export const REMOTE_RESULT = defineOp({
  name: 'RemoteResult',
  inputs: [{ name: 'output', type: 'T' }],
  attrs: { T: attr.type(ALL_TYPES), shape: attr.ints() },
  infer: ({ attrs }) => [{ dtype: attrs.T, shape: attrs.shape }],
});

const NAME = option.rule(
  "an op's raw name, such as Lgamma",
  (name) => typeof name === 'string' && /^[A-Z][\w>]*$/.test(name),
);
const OPTIONS = {
  outputs: option.required(
    option.rule(
      `an array with the dtype of each output: ${ALL_TYPES.join(', ')}`,
      (dtypes) => Array.isArray(dtypes) && Array.from(dtypes).every((dtype) => ALL_TYPES.includes(dtype as ValueType)),
    ),
  ),
  attrs: option.object,
  device: option.device,
};

/** The calls that are under way on one connection. */
export class CallsByName {
  readonly #open = new Map<number, Request>();
  #count = 0;

  find(request: unknown): Request | undefined {
    return this.#open.get(request as number);
  }

  async execute(ctx: Context, op: string, inputs: readonly Operand[], options: ExecuteOptions): Promise<Tensor[]> {
    checkValue('execute', 'the op', op, NAME);
    checkOptions(op, options, OPTIONS);
    const { outputs, attrs = {}, device } = options;
    const id = ++this.#count;
    const start = (): Tensor[] => ctx.execute(REMOTE_OP.name, inputs, { op, request: id, Tout: [...outputs] });
    let started: Tensor[];
    let request: Request;
    try {
      this.#open.set(id, (request = { attrs: encodeGiven(attrs), shapes: [] }));
      // An enclosing tidy may end before the server answers.
      started = ctx.keep(device === undefined ? start() : ctx.device(device, start));
    } catch (cause) {
      this.#open.delete(id);
      const { code, message } = statusOf(cause);
      if (code !== 'NOT_FOUND')
        throw new StatusError(code, `${op}: ${message.replace(/^RemoteOp: /, '')}`, { op, cause });
      throw invalid(`${op} was placed on a device outside this cluster. Give one of its devices as the device option.`);
    }
    try {
      const [token, ...stubs] = started;
      await token.ready();
      const [shapes, ...others] = await Promise.all(request.shapes);
      if (others.some((other) => other.some((shape, i) => !sameShape(shape, shapes[i]))))
        throw invalid(
          `${op} gave other shapes on one component than on another. Unpack its inputs, and run it on each.`,
        );
      return ctx.device(token.device, () =>
        stubs.map((stub, i) => ctx.execute(REMOTE_RESULT.name, [stub], { shape: shapes[i] })[0]),
      );
    } finally {
      this.#open.delete(id);
      for (const tensor of started) tensor.dispose();
    }
  }
}
