// A physical device's `compile`: what it has answered for each graph, and eager ops as graphs of one node.
import { chain, Future, recover, type Eventual } from '../base/async/future.js';
import { LruCache } from '../base/lru-cache.js';
import { StatusError, statusOf } from '../base/status.js';
import type { Program } from '../contract/device.js';
import { HOST_VALUE, type CompilerGraph, type Graph, type GraphNode } from '../contract/graph.js';
import type { OpSpec } from '../contract/op.js';
import type { Signature } from '../ops/signature.js';
import type { Driver } from './driver.js';
import { fingerprintOf, keyOfOp } from './fingerprint.js';
import type { Runner } from './runners.js';

/** Programs of one node that a device keeps. */
const MAX_EAGER_PROGRAMS = 1024;

/** One call of `compile`. In the end, one of `runner`, `why` and `error` is set. */
export class Compilation {
  /** Set until the device has answered. It never fails. */
  pending: Future<unknown> | undefined;
  runner: Runner | undefined;
  /** It declined. This completes "The device cannot run it: ...". */
  why: string | undefined;
  error: StatusError | undefined;
  readonly #driver: Driver;
  #program: Program | undefined;

  /** @param graph May have to wait for the values of its constants. */
  constructor(driver: Driver, graph: Eventual<Omit<CompilerGraph, 'fingerprint'>>) {
    this.#driver = driver;
    const { lane } = driver;
    const ask = (ready: Graph): Eventual<void> =>
      lane.awaitsPromise ? lane.run([], () => this.#ask(ready)) : this.#ask(ready);
    const answered = recover(
      () => chain(graph, ask),
      (thrown) => {
        const error = thrown as StatusError;
        if (error.code === 'UNIMPLEMENTED') this.#take(statusOf(error.cause ?? error).message);
        else this.error = error;
      },
    );
    if (!(answered instanceof Future)) return;
    this.pending = answered.after(() => (this.pending = undefined));
    lane.include(this.pending);
  }

  dispose(): void {
    this.#driver.hooks.afterCalls('compile', () => this.#program?.dispose?.());
  }

  #ask(graph: Graph): Eventual<void> {
    const { hooks, physical, host } = this.#driver;
    let fingerprint: string | undefined;
    const given = {
      ...graph,
      get fingerprint(): string {
        return (fingerprint ??= fingerprintOf(graph));
      },
    };
    return hooks.callAndCheck(
      'compile',
      undefined,
      () => physical.compile!(given, host),
      (answer) => this.#take(answer),
    );
  }

  #take(answer: Program | string | undefined): void {
    const { hooks, runners } = this.#driver;
    if (answer === undefined || typeof answer === 'string')
      this.why = `its compiler declined${answer ? `: ${answer}` : ''}`;
    else if (typeof answer?.run === 'function') this.runner = runners.forProgram((this.#program = answer));
    else throw hooks.fault('compile', undefined, answer, 'it must give { run }, or undefined to decline.');
  }
}

/** An eager op whose compiler has yet to answer. */
export interface Compiling {
  readonly how: 'compiling';
  readonly pending: Future<unknown> | undefined;
  /** After that: what runs the op, or undefined if the compiler declined. */
  runner(): Runner | undefined;
}

/** Takes the ops that a device has no kernel for. */
export class EagerCompiler {
  readonly #driver: Driver;
  readonly #programs = new LruCache<string, Compilation>(MAX_EAGER_PROGRAMS, (compilation) => compilation.dispose());

  /** Undefined for a device whose `compile` only gets what its kernels accept. */
  static for(driver: Driver): EagerCompiler | undefined {
    const device = driver.physical;
    const isGraphOnly = !device.execute && Object.keys(device.kernels ?? {}).length === 0;
    return !driver.isCustom && device.compile && (isGraphOnly || device.compilesWithoutKernels)
      ? new EagerCompiler(driver)
      : undefined;
  }

  private constructor(driver: Driver) {
    this.#driver = driver;
  }

  /** What will run `op`, or else why nothing will. While a function is traced, the op waits to be compiled with its stretch. */
  select(op: OpSpec, signature: Signature): Runner | Compiling | string {
    const driver = this.#driver;
    const key = keyOfOp(op);
    let compilation = this.#programs.get(key);
    if (!compilation || compilation.error) {
      const graph = graphOf(op, driver.name, signature.hasEffects(op));
      const takes = driver.physical.compiles ? compilesNode(driver, graph.nodes[0]) : !signature.isComposite;
      if (!takes) return `its compiler does not take ${op.name}`;
      if (driver.runtime.isTracing) return { how: 'compiling', pending: undefined, runner: () => undefined };
      compilation = this.#programs.set(key, new Compilation(driver, graph));
    }
    const { pending, why } = compilation;
    return pending
      ? { how: 'compiling', pending, runner: () => runnerOf(compilation) }
      : (why ?? runnerOf(compilation)!);
  }

  clear(): void {
    this.#programs.clear();
  }
}

export function compilesNode({ hooks, physical }: Driver, node: GraphNode): boolean {
  return physical.compiles ? hooks.ask('compiles', () => physical.compiles!(node), node.name) === true : !node.kernel;
}

/** A program's inputs are those that have payloads. A compiler's failure poisons, as a kernel's does. */
function runnerOf({ runner, error, why }: Compilation): Runner | undefined {
  if (why) return undefined;
  return {
    how: 'kernel',
    run(op) {
      if (error) throw error;
      return runner!.run({ ...op, inputs: op.inputs.filter(({ value }) => !value) });
    },
  };
}

function graphOf({ name, attrs, ...op }: OpSpec, device: string, hasEffects: boolean): Graph {
  let next = 0;
  const inputs = op.inputs.map(({ dtype, shape, value }) =>
    value ? { id: HOST_VALUE, dtype, shape, value } : { id: next++, dtype, shape },
  );
  const outputs = op.outputs.map(({ dtype, shape }) => ({ id: next++, dtype, shape, device }));
  return {
    inputs: inputs.flatMap((input) => (input.value ? [] : { ...input, device })),
    nodes: [{ kind: 'kernel', name, attrs, device, inputs, outputs, hasEffects }],
    outputs,
  };
}
