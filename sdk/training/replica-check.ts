// Refuses a data-parallel step whose variables differ between the replicas.
import { chain, ensure, Future, recover, settleAll, type Eventual } from '../base/async/future.js';
import { decodeData, infoOf } from '../base/dtype.js';
import { shortName } from '../base/names.js';
import { formatSpec, sameShape } from '../base/shape.js';
import { invalid, type StatusError } from '../base/status.js';
import type { Variable } from '../contract/tensor.js';
import type { Traceable } from '../core/executor.js';
import type { TensorHandle } from '../core/handle.js';
import { readValues, whenReady } from '../core/read.js';
import { Snapshot } from './snapshot.js';

type Floats = Float32Array | Float64Array;

/** Of a variable's largest value. Devices of different kinds round differently, in the initial values and at each step. */
const TOLERANCE = { alike: 1e-6, unlike: 1e-3 };

interface Guard {
  run<T>(step: () => T): T;
}

/** Compares replicas before the first step, and again whenever something other than a step has assigned to them. */
export class ReplicaCheck {
  readonly #where: string;
  readonly #handles: readonly TensorHandle[];
  readonly #guard: Traceable<Guard> = {
    run: (step) => this.#around(step),
    standIn: () => ({ run: (step) => step(), around: (run) => this.#around(run) }),
  };
  /** What the last step left. It holds no memory. */
  #trusted: Snapshot | undefined;
  /** Found after its step had started, on a device that cannot be waited for. */
  #late: StatusError | undefined;

  /** @param variables Float variables on a group. */
  constructor(where: string, variables: readonly Variable[]) {
    this.#where = where;
    this.#handles = variables.map(({ handle }) => handle as TensorHandle);
  }

  /** Runs `step` unless replicas differ. Inside `ctx.fn`, that is checked on each call. */
  guard<T>(step: () => T): T {
    const executor = this.#handles.at(0)?.runtime.executor;
    return executor ? executor.resolve<Guard>(this.#guard).run(step) : step();
  }

  #around<T>(step: () => T): T {
    const late = this.#late;
    if (late) {
      this.#late = this.#trusted = undefined;
      throw late;
    }
    const handles = this.#handles.filter(({ disposed }) => !disposed);
    // Behind a device that hides its variables, a step's assignments cannot be told from others.
    if (handles.length === 0 || this.#trusted?.isOpaque) return step();
    this.#check(handles);
    const result = step();
    using after = new Snapshot(handles);
    this.#trusted = after;
    return result;
  }

  #check(handles: readonly TensorHandle[]): void {
    const { scheduler, failures } = handles[0].runtime;
    const changed = handles.filter((handle) => !this.#trusted?.isCurrentFor(handle));
    if (changed.length === 0) return;
    const now = new Snapshot(changed);
    const valuesOf = ({ storage }: TensorHandle) => now.variables.get(storage)!.map(({ value }) => value);
    const verdict = ensure(
      () => settleAll(changed.map((handle) => this.#compare(handle, valuesOf(handle)))),
      () => now.release(),
    );
    if (!(verdict instanceof Future)) return;
    if (scheduler.blockUntil(() => verdict.state !== 'pending')) return verdict.get();
    void recover(
      () => verdict,
      (error) => failures.report((this.#late = error as StatusError)),
    );
  }

  #compare(handle: TensorHandle, values: readonly TensorHandle[]): Eventual<void> {
    const odd = recover(
      () => chain(settleAll(values.map(whenReady)), () => oddReplica(values.flatMap(leavesOf))),
      // A poisoned value fails the step with its own error.
      () => undefined,
    );
    return chain(odd, (replica) => {
      if (!replica) return;
      const variable = `variable ${this.#handles.indexOf(handle)}, ${formatSpec({ dtype: replica.dtype, shape: handle.shape })}`;
      throw invalid(
        `${this.#where}: the replicas of ${variable}, differ: that on ${shortName(replica.device)} is not the first one's equal. ` +
          `Make each variable with ctx.variable(parallel.replicate(value)), or assign it parallel.broadcast(variable). ` +
          `For sharded variables, write the step with a tape.`,
      );
    });
  }
}

function leavesOf(value: TensorHandle): TensorHandle[] {
  return value.contents?.flatMap(leavesOf) ?? [value];
}

/** The first replica that differs from replica 0. */
function oddReplica(replicas: readonly TensorHandle[]): Eventual<TensorHandle | undefined> {
  const misshapen = replicas.find(({ shape }) => !sameShape(shape, replicas[0].shape));
  if (misshapen || replicas.length < 2) return misshapen;
  const kinds = new Set(replicas.map(({ device }) => device.replace(/:\d+$/, '')));
  const tolerance =
    kinds.size === 1 ? TOLERANCE.alike : Math.max(TOLERANCE.unlike, infoOf(replicas[0].dtype)!.epsilon!);
  const reads = replicas.map((replica) => readValues(replica, 'own'));
  return chain(settleAll(reads), () => {
    const { dtype } = replicas[0];
    const values = reads.map((read) => decodeData(dtype, read instanceof Future ? read.get() : read) as Floats);
    return replicas.find((_, k) => k > 0 && !areClose(values[0], values[k], tolerance));
  });
}

function areClose(a: Floats, b: Floats, tolerance: number): boolean {
  let [largest, gap] = [0, 0];
  for (let i = 0; i < a.length; i++) {
    if (Number.isFinite(a[i])) largest = Math.max(largest, Math.abs(a[i]));
    if (!Object.is(a[i], b[i])) gap = Math.max(gap, Math.abs(a[i] - b[i]));
  }
  return gap <= tolerance * largest;
}
