// A graph under construction, and the tensors that stand for its values meanwhile.
import { LIMITS } from '../base/limits.js';
import type { Scalar } from '../base/literal.js';
import { bytesOf, type TensorSpec } from '../base/shape.js';
import { StatusError } from '../base/status.js';
import type { Attrs } from '../contract/attrs.js';
import type { CopyPolicy } from '../contract/context.js';
import type { Graph, GraphInput, GraphNode, GraphValue } from '../contract/graph.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, isTraced, TensorHandle } from '../core/handle.js';
import type { Request } from '../core/registry.js';
import type { Runtime } from '../core/runtime.js';
import { Storage, type Cell } from '../core/storage.js';
import { isRagged } from '../dispatch/check.js';
import { isSmallInteger } from '../dispatch/fold.js';

/** A node, with what it takes to run it again. */
export interface TracedNode extends GraphNode {
  readonly request?: Request | undefined;
  readonly policy?: CopyPolicy;
  readonly literal?: boolean;
  readonly loop?: { readonly signal?: AbortSignal; readonly timeoutMs?: number };
}

type NewNode = Omit<TracedNode, 'device' | 'outputs'> & { readonly device: Driver };

/** A tensor on a group from borrowed parts, without any op. */
export function packParts(
  device: Driver,
  parts: readonly TensorHandle[],
  whole: TensorSpec & { readonly layout?: string },
): TensorHandle {
  const payload = device.hooks.ask('pack', () =>
    device.custom.pack!(parts, device.host, { dtype: whole.dtype, shape: whole.shape, layout: whole.layout }),
  );
  const { dtype, shape } = device.calls.describe(payload, 'PackParts') ?? parts[0];
  const storage = new Storage(device, 0, 'kernel', 'PackParts');
  storage.own(payload);
  return new TensorHandle(dtype, Object.freeze(shape), storage);
}

const layoutAttrs = ({ layout }: TensorHandle): Attrs => (layout === undefined ? {} : { layout });

export class GraphBuilder {
  /** A new one in each region and rehearsal, whose values mean nothing outside it. */
  scope: object = {};
  readonly inputs: GraphValue[] = [];
  readonly nodes: TracedNode[] = [];
  /** Tensors and variable handles that the function found in its surroundings, or made from literals. Owned. */
  readonly constants = new Map<number, TensorHandle>();
  /** The value of each constant that was a single JavaScript value. */
  readonly scalars = new Map<number, Scalar>();
  /** The variables that the function used, on devices of any kind. */
  readonly variables = new Set<Cell>();
  /** Nodes are dropped rather than added. */
  isRehearsing = false;
  /** How many branches and loop bodies are being traced, one inside another. */
  regionDepth = 0;
  /** Marks the nodes that are added now. */
  recomputation: number | undefined;
  #nextId = 0;
  /** By id. */
  readonly values: GraphValue[] = [];
  /** The tensors of a group that `use` has packed, in order. */
  readonly #packed: Storage[] = [];
  readonly #ids = new Map<Storage, number>();
  readonly #scalarIds = new Map<string, number>();
  /** For a stand-in on a wrapper, one for what is inside. Owned. */
  readonly #inner = new Map<Storage, TensorHandle>();
  readonly #originals = new Map<Storage, Storage>();

  /** Every stand-in is poisoned with this, so reading one, or using it outside the trace, throws it. */
  readonly #noValues = new StatusError(
    'FAILED_PRECONDITION',
    'This tensor only stands for a value while ctx.fn is tracing, so it cannot be read, decide a shape or be kept for later. ' +
      'Return it from the function and read the result; pass what decides a shape as a JavaScript value.',
  );

  constructor(readonly runtime: Runtime) {}

  cannotTrace(why: string): StatusError {
    return new StatusError('UNIMPLEMENTED', `ctx.fn cannot trace it: ${why} Run it outside the function.`);
  }

  /** A tensor without values, which is no value of the graph until a node makes it. */
  standIn({ dtype, shape }: TensorSpec, device: Driver): TensorHandle {
    if (device.over) return this.wrap(this.standIn({ dtype, shape }, device.over.homeFor(dtype)), device);
    if (device.custom.traceable && !isRagged({ dtype, shape })) {
      const parts = device.components.map((component) => this.standIn({ dtype, shape }, component.homeFor(dtype)));
      const packed = this.rehearse(() => packParts(device, parts, { dtype, shape }));
      disposeAll(parts);
      return packed;
    }
    const storage = new Storage(device, Math.max(0, bytesOf({ dtype, shape })), 'traced');
    storage.error = this.#noValues;
    return new TensorHandle(dtype, shape, storage);
  }

  /** A stand-in on a wrapper. It takes over `inner`. */
  wrap(inner: TensorHandle, device: Driver): TensorHandle {
    const storage = new Storage(device, inner.storage.bytes, 'traced');
    storage.error = this.#noValues;
    this.#inner.set(storage, inner);
    storage.layout = inner.layout;
    return new TensorHandle(inner.dtype, inner.shape, storage);
  }

  /** What `wrapper` would pass on for `tensor`. Borrowed. */
  below(tensor: TensorHandle, wrapper: Driver): TensorHandle {
    const { storage } = tensor;
    if (storage.device !== wrapper) return tensor;
    const inner = this.#inner.get(storage) ?? tensor.inner;
    if (inner) return inner;
    if (tensor.dtype === 'resource') {
      const message = `ctx.fn cannot trace it: its variable is not yet ready on ${wrapper.label}. Make it outside the function, and await ctx.sync() before the first call.`;
      throw storage.error ?? new StatusError('FAILED_PRECONDITION', message);
    }
    this.#inner.set(storage, this.standIn(tensor, wrapper.over!.homeFor(tensor.dtype)));
    return this.#inner.get(storage)!;
  }

  /** A stand-in for an argument. */
  addInput(like: TensorHandle): TensorHandle {
    const value = this.#newValue(like);
    this.inputs.push(value);
    return this.#standInLike(like, value);
  }

  /** Adds a node whose outputs are like `templates`, which are borrowed, and returns stand-ins for them. */
  add(node: NewNode, templates: readonly TensorHandle[]): TensorHandle[] {
    const outputs = templates.map((like) => this.#newValue(like));
    if (!this.isRehearsing) this.#append(Object.assign({}, node, { device: node.device.name, outputs }));
    return templates.map((like, i) => this.#standInLike(like, outputs[i]));
  }

  /** Gives `standIn`, and all inside it, the small integers that `like` has at hand. They must be the same on every call. */
  inheritValues(standIn: TensorHandle, like: TensorHandle): void {
    if (isSmallInteger(like)) standIn.storage.known ??= like.storage.sureValues;
    if (standIn.device !== like.device) return;
    const inside = ({ storage, inner, parts }: TensorHandle): readonly TensorHandle[] => {
      const wrapped = this.#inner.get(storage) ?? inner;
      return wrapped ? [wrapped] : (parts ?? []);
    };
    const templates = inside(like);
    inside(standIn).forEach((each, k) => templates[k] && this.inheritValues(each, templates[k]));
  }

  /** The value that `tensor` stands for. A real tensor becomes a constant. */
  use(tensor: TensorHandle): GraphInput {
    const { dtype, shape, storage } = tensor;
    if (this.isRehearsing) return { id: 0, dtype, shape };
    let id = this.#ids.get(storage);
    if (id === undefined) {
      if (storage.origin === 'traced') throw storage.error!;
      const value = this.#newValue(tensor);
      if (isTraced(tensor)) {
        const inputs = tensor.parts!.map((part) => this.use(part));
        this.#packed.push(storage);
        this.#append({
          kind: 'pack',
          name: 'PackParts',
          attrs: layoutAttrs(tensor),
          device: value.device,
          inputs,
          outputs: [value],
          hasEffects: false,
        });
      } else this.constants.set(value.id, tensor.share());
      this.#ids.set(storage, (id = value.id));
    }
    return { id, dtype, shape };
  }

  /** Like `use`, for a constant with one element. Equal ones are one value. */
  useScalar(tensor: TensorHandle, scalar: Scalar): GraphInput {
    const { dtype, shape, device } = tensor;
    const key = `${device} ${dtype} ${Object.is(scalar, -0) ? '-0' : scalar}`;
    if (this.isRehearsing) return this.use(tensor);
    const id = this.#scalarIds.get(key) ?? this.use(tensor).id;
    this.#scalarIds.set(key, id);
    this.scalars.set(id, scalar);
    return { id, dtype, shape };
  }

  noteCopy({ storage: original }: TensorHandle, { storage: copy }: TensorHandle): void {
    if (!original.device.isCustom && !copy.device.isCustom) this.#originals.set(copy, original);
  }

  /** What `tensor` is a copy of, if that is on `device`. */
  originalOf({ dtype, shape, storage }: TensorHandle, device: Driver): TensorHandle | undefined {
    const original = this.#originals.get(storage);
    return original?.device === device ? new TensorHandle(dtype, shape, original.retain()) : undefined;
  }

  /** Takes the inputs and nodes that `trace` adds out of the graph, as a graph of their own with the outputs that it gives. */
  region(trace: () => readonly GraphInput[]): Graph {
    const [inputs, nodes, packed] = [this.inputs.length, this.nodes.length, this.#packed.length];
    const { scope } = this;
    this.scope = {};
    this.regionDepth++;
    try {
      const outputs = trace();
      return { inputs: this.inputs.slice(inputs), nodes: this.nodes.slice(nodes), outputs };
    } finally {
      this.scope = scope;
      this.regionDepth--;
      this.inputs.length = inputs;
      this.nodes.length = nodes;
      for (const storage of this.#packed.splice(packed)) this.#ids.delete(storage);
    }
  }

  rehearse<T>(ops: () => T): T {
    const [was, scope] = [this.isRehearsing, this.scope];
    this.isRehearsing = true;
    this.scope = {};
    try {
      return ops();
    } finally {
      this.isRehearsing = was;
      this.scope = scope;
    }
  }

  /** Frees all but the constants. */
  close(): void {
    disposeAll([...this.#inner.values()]);
    this.#inner.clear();
  }

  #append(node: TracedNode): void {
    if (this.nodes.length >= LIMITS.graphNodes) {
      throw new StatusError(
        'RESOURCE_EXHAUSTED',
        `the traced graph would have over ${LIMITS.graphNodes} nodes. Tracing unrolls loops: trace one step, and loop outside ctx.fn.`,
      );
    }
    const { recomputation } = this;
    this.nodes.push(recomputation ? { ...node, recomputation } : node);
  }

  newId(): number {
    return this.#nextId++;
  }

  #newValue({ dtype, shape, device }: TensorHandle): GraphValue {
    const id = this.newId();
    return (this.values[id] = { id, dtype, shape, device });
  }

  /** A traceable group's tensor is real, with stand-ins for parts, so that the group can work on it as always. */
  #standInLike(like: TensorHandle, value: GraphValue): TensorHandle {
    const { device } = like.storage;
    let standIn: TensorHandle;
    if (device.custom.traceable) {
      if (!like.parts) throw like.storage.error ?? this.cannotTrace(`a tensor on ${device.label} is not yet ready.`);
      const inputs = [{ id: value.id, dtype: value.dtype, shape: value.shape }];
      const parts = this.add(
        { kind: 'unpack', name: 'UnpackParts', attrs: layoutAttrs(like), device, inputs, hasEffects: false },
        like.parts,
      );
      standIn = this.rehearse(() => packParts(device, parts, like));
      disposeAll(parts);
    } else if (device.over) {
      const inner = this.below(like, device);
      standIn = this.wrap(
        this.rehearse(() => this.#standInLike(inner, this.#newValue(inner))),
        device,
      );
    } else standIn = this.standIn(like, device);
    if (!this.isRehearsing) this.#ids.set(standIn.storage, value.id);
    return standIn;
  }
}
