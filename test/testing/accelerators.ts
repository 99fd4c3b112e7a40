// Devices that use the optional parts of the contract. Each is sound unless it is given a mistake to make.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { decodeData, defineDevice, encodeData, runReference, sameShape, sizeOf, StatusError } from 'tensoryard';
import type {
  CompilerGraph,
  DeviceHost,
  DeviceInput,
  DeviceOp,
  Expr,
  GraphNode,
  Kernel,
  OpSpec,
  PhysicalDevice,
} from 'tensoryard';

type Floats = Float32Array;
type Members<Payload = Floats> = Partial<PhysicalDevice<Payload>>;

const compute = (host: DeviceHost, op: OpSpec, values: Floats[]) =>
  runReference(host.record(op.name)!, op, values).map((y) => y.slice()) as Floats[];
const payloadsOf = <Payload>({ inputs }: DeviceOp<Payload>) => inputs.map(({ payload }) => payload);
const REFERENCE: Kernel<Floats> = { run: (op, host) => compute(host, op, payloadsOf(op)) };
const kernelsFor = <Payload>(ops: string[], kernel: Kernel<Payload>) =>
  Object.fromEntries(ops.map((op) => [op, kernel]));
const OPS = ['Neg', 'AddV2', 'Sub', 'Mul', 'MatMul', 'Sum', 'Transpose'];

/** Its `release` spoils the payload, as reuse of the memory would. */
export function device<Payload = Floats>(members: Members<Payload> = {}): PhysicalDevice {
  const base = { name: 'ACME:0', dtypes: ['float32'], kernels: kernelsFor(['Neg'], REFERENCE) };
  const storage = {
    copyIn: ({ data }: any) => data,
    copyOut: (data: Floats) => data,
    release: (data: Floats) => void data.fill?.(77),
  };
  return defineDevice({ ...base, ...storage, ...members } as PhysicalDevice);
}

type Half = 'float16' | 'bfloat16';

/** Keeps float32 as `stored`, and says that it keeps it as `declared`. */
export function halved(
  stored: Half,
  declared: Half | undefined,
  mistake?: 'sums in 16 bits' | 'is a tenth off' | 'drops a bit',
): PhysicalDevice {
  const round = (data: Floats) => decodeData(stored, encodeData(stored, data)) as Floats;
  const run: Kernel<Floats>['run'] = (op, host) => {
    const [x] = payloadsOf(op);
    if (mistake === 'sums in 16 bits' && op.name === 'Sum' && sizeOf(op.outputs[0].shape) === 1)
      return [x.reduce((total, term) => round(total.map((sum) => sum + term)), Float32Array.of(0))];
    return compute(host, op, payloadsOf(op)).map((y) =>
      round(mistake === 'is a tenth off' ? y.map((v) => 1.1 * v) : y),
    );
  };
  const coarse = (data: Floats) =>
    new Float32Array(new Uint32Array(data.buffer).map((bits) => bits & 0xfffe0000).buffer);
  return device({
    precision: declared && { float32: declared },
    copyIn: ({ data }) => (mistake === 'drops a bit' ? coarse : round)(data as Floats),
    kernels: kernelsFor(['Neg', 'Exp', 'Sum'], { run }),
  });
}

export type CompilerMistake =
  | 'returns garbage'
  | 'keeps its first arguments'
  | 'reuses its output buffers'
  | 'caches constants by fingerprint'
  | 'caches programs by op names'
  | 'ignores the attributes of later nodes'
  | 'swaps fused operands'
  | 'drops a tail'
  | 'drops a head'
  | 'writes over what is only donatable'
  | 'never frees a program';

const SCALARS: Record<string, (a: number, b: number) => number> = {
  neg: (a) => -a,
  add: (a, b) => a + b,
  sub: (a, b) => a - b,
  mul: (a, b) => a * b,
};

/** Without `kernels` it is graph-only. */
export function compiling(mistake?: CompilerMistake, members: Members = {}): PhysicalDevice {
  const cache = new Map<string, CompilerGraph>();
  let programs = 0;

  function runFused(host: DeviceHost, { fusion, inputs, outputs }: GraphNode, values: Floats[]): Floats[] {
    const { kind, expr, core } = fusion!;
    const { shape } = kind === 'head' ? core!.inputs[0] : outputs[0];
    const stretch = (x: Floats, i: number) =>
      compute(
        host,
        {
          name: 'AddV2',
          attrs: { T: 'float32' },
          inputs: [inputs[i], { dtype: 'float32', shape }],
          outputs: [{ dtype: 'float32', shape }],
        },
        [x, new Float32Array(sizeOf(shape))],
      )[0];
    const product = kind === 'tail' ? compute(host, core!, values)[0] : undefined;
    const evaluate = (term: Expr): Floats => {
      if (term.op === 'const') return new Float32Array(sizeOf(shape)).fill(term.value);
      if (term.op === 'input') return term.index === inputs.length ? product! : stretch(values[term.index], term.index);
      const args = term.args.map(evaluate);
      const [a, b = a] = mistake === 'swaps fused operands' ? args.reverse() : args;
      return a.map((v, i) => SCALARS[term.op](v, b[i]));
    };
    if (kind === 'head')
      return compute(host, core!, [mistake === 'drops a head' ? stretch(values[0], 0) : evaluate(expr)]);
    return [product && mistake === 'drops a tail' ? product : evaluate(expr)];
  }

  function compile(given: CompilerGraph, host: DeviceHost) {
    const key =
      mistake === 'caches programs by op names' ? given.nodes.map(({ name }) => name).join() : given.fingerprint;
    const caches = mistake?.startsWith('caches') && given.nodes.length > 1;
    const { inputs, nodes, outputs } = caches ? (cache.get(key) ?? cache.set(key, given).get(key)!) : given;
    let [kept, buffers]: (Floats[] | undefined)[] = [];
    programs++;
    const run = (op: DeviceOp<Floats>) => {
      const args =
        mistake === 'keeps its first arguments' ? (kept ??= payloadsOf(op).map((x) => x.slice())) : payloadsOf(op);
      const usesConstants = mistake !== 'caches programs by op names';
      const values = new Map(
        inputs.map(({ id, constant }, i) => [id, (usesConstants && (constant as Floats)) || args[i]]),
      );
      for (const [n, node] of nodes.entries()) {
        const operands = node.inputs.map(({ id }) => values.get(id)!);
        const attrs =
          mistake === 'ignores the attributes of later nodes'
            ? nodes.find(({ name }) => name === node.name)!.attrs
            : nodes[n].attrs;
        const results = node.fusion ? runFused(host, node, operands) : compute(host, { ...node, attrs }, operands);
        results.forEach((y, i) => values.set(node.outputs[i].id, y));
      }
      const results = outputs.map(({ id }) => values.get(id)!.map((v) => (mistake === 'returns garbage' ? 666 : v)));
      const mayOverwrite = (i: number) =>
        mistake === 'writes over what is only donatable' ? inputs[i].donatable : op.inputs[i].donated;
      const spare = args.find((x, i) => mayOverwrite(i) && x.length === results[0].length);
      if (spare) results[0] = (spare.set(results[0]), spare);
      if (mistake !== 'reuses its output buffers') return results;
      buffers ??= results;
      return buffers.map((buffer, i) => (buffer.set(results[i]), buffer.subarray()));
    };
    return { run, dispose: () => void (mistake === 'never frees a program' || programs--) };
  }

  return device({
    kernels: kernelsFor(OPS, REFERENCE),
    compile,
    compiles: ({ name, fusion }) => (fusion?.ops ?? [name]).every((op) => OPS.includes(op)),
    memory: () => ({ programs }),
    ...members,
  });
}

export function donating(
  mistake?: 'transposes in place' | 'writes over a broadcast input' | 'takes one donation for both',
): PhysicalDevice {
  const AddV2: Kernel<Floats> = {
    run(op, host) {
      const [sum] = compute(host, op, payloadsOf(op));
      const fits = (x: DeviceInput<Floats>) =>
        mistake === 'writes over a broadcast input' || sameShape(x.shape, op.outputs[0].shape);
      const isDonated = (x: DeviceInput<Floats>) =>
        mistake === 'takes one donation for both' ? op.inputs.some((y) => y.donated) : x.donated;
      const spare = op.inputs.findLast((x) => isDonated(x) && fits(x))?.payload;
      return [spare ? (spare.set(sum.subarray(0, spare.length)), spare) : sum];
    },
  };
  const Transpose: Kernel<Floats> = {
    run(op, host) {
      const [{ payload, donated }] = op.inputs;
      if (!donated || mistake !== 'transposes in place') return compute(host, op, [payload]);
      compute(host, op, [payload.map((_, i) => i)])[0].forEach((from, to) => (payload[to] = payload[from]));
      return [payload];
    },
  };
  return device({ kernels: { AddV2, Transpose } });
}

export type PeerMistake =
  | 'shares the payload'
  | 'borrows without copying'
  | 'sums for a maximum'
  | 'reduces only two pieces'
  | 'gathers backwards'
  | 'broadcasts the wrong length'
  | 'gives all one result';

export function peer(mistake?: PeerMistake): PhysicalDevice {
  const REDUCE = {
    sum: (a, b) => a + b,
    mean: (a, b) => a + b,
    product: (a, b) => a * b,
    min: Math.min,
    max: Math.max,
  };
  return device({
    family: 'acme',
    copyFrom: ({ payload }) => (mistake === 'shares the payload' ? payload.subarray() : payload.slice()),
    loans: {
      lend: (payload) => lent.push(payload) - 1,
      borrow: (loan) => ({
        payload: lent[loan as number][mistake === 'borrows without copying' ? 'subarray' : 'slice'](),
      }),
      reclaim: () => undefined,
    },
    collective: (collective, _, devices) => ({
      run(inputs) {
        const pieces = inputs.map(({ payload }) => payload);
        let [result] = pieces;
        if (collective.kind === 'allReduce') {
          const { reduction } = collective;
          const reduce = REDUCE[mistake === 'sums for a maximum' && reduction === 'max' ? 'sum' : reduction];
          const terms = pieces.slice(0, mistake === 'reduces only two pieces' ? 2 : undefined);
          result = result.map(
            (_, i) => terms.map((x) => x[i]).reduce((a, b) => reduce(a, b)) / (reduction === 'mean' ? terms.length : 1),
          );
        } else if (collective.kind === 'allGather') {
          result = Float32Array.from(
            (mistake === 'gathers backwards' ? pieces.reverse() : pieces).flatMap((x) => [...x]),
          );
        } else {
          result = mistake === 'broadcasts the wrong length' ? result.slice().fill(0, 65536) : result.slice();
        }
        return devices.map(() => (mistake === 'gives all one result' ? result.subarray() : result.slice()));
      },
    }),
  });
}
const lent: Floats[] = [];

interface Late {
  data?: Floats;
  error?: unknown;
}

/** It keeps an op's failure in the payload, as a device with a queue does. */
export function failingLate(mistake?: 'tells nobody' | 'does not pass it on' | 'is always ready'): PhysicalDevice {
  const run: Kernel<Late>['run'] = (op, host) => {
    const error = op.inputs.find(({ payload }) => payload?.error)?.payload.error;
    if (error)
      return [mistake === 'does not pass it on' ? { data: new Float32Array(sizeOf(op.outputs[0].shape)) } : { error }];
    try {
      return compute(
        host,
        op,
        op.inputs.map(({ payload }) => payload?.data as Floats),
      ).map((data) => ({ data }));
    } catch (thrown) {
      return [{ error: mistake === 'tells nobody' ? thrown : host.fail(op.name, thrown) }];
    }
  };
  const ready = ({ error }: Late) => {
    if (error) throw error;
  };
  return device<Late>({
    dtypes: ['float32', 'int32'],
    copyIn: ({ data }) => ({ data: data as Floats }),
    copyOut: (payload) => (ready(payload), payload.data!),
    ready: mistake === 'is always ready' ? () => undefined : ready,
    kernels: kernelsFor(['Neg', 'GatherV2'], { run }),
  });
}

/** Its reads go through a staging buffer, and take a turn of the event loop. */
export function staging(members: Members, mistake?: 'has one buffer'): PhysicalDevice {
  const shared = new Float32Array(100_000);
  const stage = (payload: Floats) =>
    mistake ? (shared.set(payload), shared.subarray(0, payload.length)) : payload.slice();
  return device({
    copyIn: ({ data }) => data.slice() as Floats,
    copyOut: (payload) => nextTurn(stage(payload)),
    ...members,
  });
}

export function evicting(mistake?: 'forgets it in kernels'): PhysicalDevice {
  type Held = { card: Floats; host?: Floats };
  const restored = (held: Held) => held.host ?? held.card;
  return device<Held>({
    copyIn: ({ data }) => ({ card: data as Floats }),
    copyOut: restored,
    mayEvict(values) {
      for (const { payload } of values) payload.host ??= payload.card.slice();
      for (const { payload } of values) payload.card.fill(0);
    },
    kernels: {
      Neg: {
        run: ({ inputs: [{ payload }] }) => [{ card: (mistake ? payload.card : restored(payload)).map((v) => -v) }],
      },
    },
  });
}

export const refusing = (): never => {
  throw new StatusError('INTERNAL', 'the driver is confused.');
};
