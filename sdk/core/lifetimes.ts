// Who frees the program's tensors: a `tidy`, or else, as a last resort, the garbage collector.
import { types } from 'node:util';
import { getHeapStatistics } from 'node:v8';
import { LIMITS } from '../base/limits.js';
import { StatusError } from '../base/status.js';
import type { TensorTracker } from '../contract/context.js';
import { isTensor, isVariable } from '../contract/tensor.js';
import type { TensorHandle } from './handle.js';

/** A `tidy` block, or the list of tensors that are in none. */
export class Owner {
  ended = false;
  #tensors: TensorHandle[] = [];
  #sweepAt = 1024;

  constructor(readonly parent?: Owner) {}

  /** Work that outlives its `tidy` belongs to the nearest one that is still running. */
  get live(): Owner | undefined {
    return this.ended ? this.parent?.live : this;
  }

  add(tensor: TensorHandle): void {
    tensor.owner = this;
    if (this.#tensors.push(tensor) < this.#sweepAt) return;
    this.#tensors = this.takeAll();
    this.#sweepAt = Math.max(1024, this.#tensors.length * 2);
  }

  /** The list is swept lazily, so only the commonest case is handled now. */
  forget(tensor: TensorHandle): void {
    const tensors = this.#tensors;
    if (tensors.length > 0 && tensors[tensors.length - 1] === tensor) tensors.pop();
  }

  get isEmpty(): boolean {
    return this.#tensors.length === 0;
  }

  takeAll(): TensorHandle[] {
    return this.#tensors.splice(0).filter((tensor) => tensor.owner === this);
  }
}

/** Any heap has room for this many, and asking for its size would slow every start. */
const FEW_TENSORS = 16_384;
/** A live tensor takes under 500 bytes of heap, so allowing one for this many leaves the program half of it. */
const HEAP_BYTES_PER_TENSOR = 1024;

/** Enough to reach the program's own frames through a backward pass. */
const SITE_FRAMES = 40;

// One for all contexts: if a registry is collected while it has work pending, Node 20 never runs a finalizer again.
const finalizer = new FinalizationRegistry<WeakRef<TensorHandle>>((guard) => guard.deref()?.dispose());

export class Lifetimes {
  /** Tensors that the program holds. */
  count = 0;
  readonly #untidied = new Owner();
  readonly #trackers = new Set<Map<TensorHandle, Error>>();
  #guardScheduled = false;
  #most: number | undefined;
  /** The finalizer holds them weakly, since they lead to the whole context. */
  readonly #guards = new Set<TensorHandle>();

  checkRoom(): void {
    if (this.count < FEW_TENSORS) return;
    if (this.count < (this.#most ??= getHeapStatistics().heap_size_limit / HEAP_BYTES_PER_TENSOR)) return;
    throw new StatusError(
      'RESOURCE_EXHAUSTED',
      `${this.count} tensors are alive, which is all that the JavaScript heap has room for. ${FREE_TENSORS_HINT}`,
    );
  }

  /** Hands `tensor` to the program. */
  track(tensor: TensorHandle, tidy: Owner | undefined): TensorHandle {
    this.count++;
    if (this.#trackers.size > 0) this.#noteSite(tensor);
    this.#give(tensor, tidy);
    return tensor;
  }

  untrack(tensor: TensorHandle): void {
    this.count--;
    if (this.#trackers.size > 0) for (const sites of this.#trackers) sites.delete(tensor);
    tensor.owner!.forget(tensor);
    tensor.owner = undefined;
    if (tensor.guard && this.#guards.delete(tensor.guard)) finalizer.unregister(tensor.guard);
    tensor.guard = undefined;
  }

  /** Takes `tensor` out of its `tidy`. */
  keep(tensor: TensorHandle): void {
    if (tensor.owner && tensor.owner !== this.#untidied) this.#give(tensor, undefined);
  }

  /** Disposes of what `tidy` holds, except what is inside `result`, which passes to the next one out. */
  end(tidy: Owner, result: unknown): void {
    tidy.ended = true;
    if (tidy.isEmpty) return;
    const tensors = tidy.takeAll();
    if (tensors.length === 0) return;
    const spared = tensorsInside(result);
    for (const tensor of tensors) {
      if (spared.has(tensor)) this.#give(tensor, tidy.parent);
      else tensor.dispose();
    }
  }

  /** Moves what `owner` holds to its parent `tidy`, or frees it if that has ended. Tensors that pass `isKept` join no `tidy`. */
  passOn(owner: Owner, isKept: (tensor: TensorHandle) => boolean): void {
    for (const tensor of owner.takeAll()) {
      if (isKept(tensor)) this.#give(tensor, undefined);
      else if (owner.parent!.ended) tensor.dispose();
      else this.#give(tensor, owner.parent);
    }
  }

  startTracker(): TensorTracker {
    const sites = new Map<TensorHandle, Error>();
    this.#trackers.add(sites);
    const live: TensorTracker['live'] = () =>
      [...sites]
        .filter(([tensor]) => !tensor.disposed)
        .map(([tensor, { stack = '' }]) => ({ tensor, site: stack.slice(stack.indexOf('\n') + 1) }));
    return { live, stop: () => void this.#trackers.delete(sites) };
  }

  #noteSite(tensor: TensorHandle): void {
    const limit = Error.stackTraceLimit;
    Error.stackTraceLimit = SITE_FRAMES;
    const site = new Error();
    Error.stackTraceLimit = limit;
    for (const sites of this.#trackers) sites.set(tensor, site);
  }

  #give(tensor: TensorHandle, tidy: Owner | undefined): void {
    const owner = tidy?.live;
    if (owner) return owner.add(tensor);
    this.#untidied.add(tensor);
    if (this.#guardScheduled) return;
    // Finalizers cannot run before the next turn, so most tensors are gone before they would need registering.
    this.#guardScheduled = true;
    setImmediate(() => this.#guardSurvivors()).unref();
  }

  #guardSurvivors(): void {
    this.#guardScheduled = false;
    for (const tensor of this.#untidied.takeAll()) {
      // Nothing could catch an error here, and a program may well freeze all that it holds.
      if (Object.isFrozen(tensor)) continue;
      const guard = tensor.unowned();
      guard.owner = tensor.owner;
      guard.node = tensor.node;
      tensor.guard = guard.guard = guard;
      this.#guards.add(guard);
      finalizer.register(tensor, new WeakRef(guard), guard);
    }
  }
}

export const FREE_TENSORS_HINT =
  'Free the tensors that you are done with: wrap each step in ctx.tidy, or call dispose.';

/** Every tensor that `root` leads to through arrays, maps, sets and own data properties. */
export function tensorsInside(root: unknown): Set<unknown> {
  const found = new Set<unknown>();
  const seen = new Set<unknown>();
  const visit = (value: unknown): void => {
    if (typeof value !== 'object' || value === null || ArrayBuffer.isView(value)) return;
    if (isTensor(value)) found.add(value);
    else if (!isVariable(value)) seen.add(value);
  };
  visit(root);
  for (const container of seen) {
    // A long array may be nearly all holes.
    if (Array.isArray(container) && container.length > LIMITS.structureItems) Object.values(container).forEach(visit);
    else if (Array.isArray(container) || types.isSet(container) || types.isMap(container)) {
      for (const item of container) visit(item);
    } else {
      for (const { value } of Object.values(Object.getOwnPropertyDescriptors(container))) visit(value);
    }
  }
  return found;
}
