// Runs a model's plan: as a traced function where it can be traced, and otherwise op by op.
import { randomInt } from 'node:crypto';
import { isTracing, LruCache } from '../../kit/index.js';
import {
  isTensor,
  isVariable,
  LIMITS,
  shortName,
  statusOf,
  type Context,
  type Operand,
  type StatusError,
  type Tensor,
  type TracedFunction,
} from '../../sdk/index.js';
import { checkHeap } from './heap.js';

/** Sets of feeds and fetches whose compiled graphs are kept. */
const MAX_PROGRAMS = 32;
/** Heap bytes for a node while it is traced and compiled. A graph with no room for that runs op by op. */
export const TRACE_BYTES = 3000;
/**
 * The codes with which a trace fails when a shape or a branch depends on data, or the graph is too large. The graph then
 * runs op by op, where a failure with any other cause happens again.
 */
const UNTRACEABLE = ['FAILED_PRECONDITION', 'UNIMPLEMENTED', 'RESOURCE_EXHAUSTED'];

export interface Sized {
  /** Its steps, and those of the functions that it calls. */
  readonly size: number;
  /** It needs a new seed for each run. */
  readonly isRandom: boolean;
}

export interface Run {
  /** Borrowed. */
  readonly feeds: readonly Tensor[];
  /** Two int32, for a plan that draws random numbers. */
  readonly seed: Tensor | undefined;
  readonly isTraced: boolean;
}

export class Program<Plan extends Sized> {
  readonly #traced: TracedFunction<[Tensor[], Tensor | undefined, string], Tensor[]>;
  /** The devices on which it has proved untraceable, and runs op by op. */
  readonly #eagerDevices = new Set<string>();

  /** @param execute Issues the plan's ops, and gives new handles. */
  constructor(
    readonly ctx: Context,
    readonly plan: Plan,
    readonly compiles: boolean,
    readonly execute: (run: Run) => Tensor[],
  ) {
    const loadedGraph = (feeds: Tensor[], seed: Tensor | undefined): Tensor[] => {
      checkHeap('its trace', Math.min(plan.size, LIMITS.graphNodes) * TRACE_BYTES);
      return execute({ feeds, seed, isTraced: true });
    };
    // A model assigns no variable, so this only lets a loop write over its state.
    this.#traced = ctx.fn(loadedGraph, { donate: true });
  }

  /** Call it inside `runPlaced`. @param variant Runs that differ in it do not share a trace. */
  run(device: string, feeds: Tensor[], variant = ''): Tensor[] {
    const seed = this.plan.isRandom
      ? this.ctx.tensor(Int32Array.of(randomInt(2 ** 31), randomInt(2 ** 30)))
      : undefined;
    // Inside the program's own traced function, no value can be read, whether or not the model compiles.
    if (!this.compiles) return this.execute({ feeds, seed, isTraced: feeds.some(isTracing) });
    const eagerly = (): Tensor[] => this.execute({ feeds, seed, isTraced: false });
    if (this.#eagerDevices.has(device)) return eagerly();
    try {
      return this.#traced(feeds, seed, variant);
    } catch (error) {
      const { code } = statusOf(error);
      if (!UNTRACEABLE.includes(code)) throw error;
      const results = eagerly();
      // A device that is full now may have room for the next run.
      if (code !== 'RESOURCE_EXHAUSTED' || !(error as StatusError).device) this.#eagerDevices.add(device);
      return results;
    }
  }

  /** Frees its compiled graphs. It can still run. */
  dropTraces(): void {
    this.#traced.dispose();
  }
}

export function programCache<P extends Program<Sized>>(): LruCache<string, P> {
  return new LruCache<string, P>(MAX_PROGRAMS, (program) => program.dropTraces());
}

/**
 * Calls `run` in a `tidy` of its own, and in the scope of the device that the model runs on. As an op does, an
 * unscoped model runs where its first input that is not in host memory lives.
 */
export function runPlaced(ctx: Context, feeds: readonly Operand[], run: (device: string) => Tensor[]): Tensor[] {
  return ctx.tidy(
    () => {
      const scope = ctx.currentDevice();
      const homes = scope.requested
        ? []
        : feeds.flatMap((feed) => (isTensor(feed) || isVariable(feed) ? feed.device : []));
      const device = homes.find((home) => shortName(home) !== 'CPU:0') ?? scope.name;
      return device === scope.name ? run(device) : ctx.device(device, () => run(device));
    },
    { spareDevices: true },
  );
}
