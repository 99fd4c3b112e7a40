// What a case should give, from a context that has nothing but the reference kernels.
import {
  ALL_TYPES,
  Context,
  isFloat,
  STANDARD_OPS,
  StatusError,
  type DeviceHost,
  type HostTensor,
  type OpRecord,
  type Tensor,
} from '../../sdk/index.js';
import { fakeDevice } from '../fake-device.js';
import { HOST_CPU, type Case, type CaseInput } from './cases.js';
import { Target } from './harness.js';

/** The results, or the failure. */
export type Outcome = readonly HostTensor[] | StatusError;

export interface Gradients {
  readonly sources: number[];
  readonly upstream: Map<number, CaseInput>;
  readonly gradients: Tensor[];
}

/** Upstream gradients that differ by element, so that errors do not cancel. */
const UPSTREAM = [0.75, -1.25, 0.5, 1, -0.25, 1.5, -0.75];

/** The gradients of a case's float outputs for its float inputs. */
export function differentiate(target: Target, call: Case): Gradients {
  const inputs = call.inputs.map((input) => target.put(input));
  const sources = [...inputs.keys()].filter((i) => isFloat(inputs[i].dtype) && !call.inputs[i].host);
  const watched = sources.map((i) => inputs[i]);
  using tape = target.ctx.tape();
  tape.watch(watched);
  const outputs = tape.record(() => target.execute(call, inputs));
  const upstream = new Map<number, CaseInput>();
  for (const [i, { dtype, shape }] of outputs.entries()) {
    if (isFloat(dtype)) upstream.set(i, { dtype, shape, pattern: UPSTREAM });
  }
  const targets = [...upstream.keys()].map((i) => outputs[i]);
  if (targets.length === 0 || watched.length === 0) return { sources, upstream, gradients: [] };
  const options = { upstream: [...upstream.values()].map((dy) => target.put(dy)), unconnected: 'zero' } as const;
  return { sources, upstream, gradients: tape.gradient(targets, watched, options) as Tensor[] };
}

export const isStandard = (record: OpRecord): boolean => STANDARD_OPS.includes(record);

export class Reference extends Target {
  static async open(records: readonly OpRecord[]): Promise<Reference> {
    const ops = records.filter((record) => !isStandard(record));
    let host!: DeviceHost;
    const ctx = await Context.create({
      ...fakeDevice({ name: HOST_CPU, dtypes: ALL_TYPES, ops }),
      open: (given) => void (host = given),
    });
    return new Reference(ctx, HOST_CPU, host);
  }

  /** Undefined if the op refuses the call outright, which says nothing about any device. */
  outcomeOf(compute: () => readonly Tensor[]): Promise<Outcome | undefined> {
    return this.ctx.tidy(async () => {
      let results: readonly Tensor[];
      try {
        results = compute();
      } catch (error) {
        if (error instanceof StatusError) return undefined;
        throw error;
      }
      try {
        await this.ctx.sync();
        return (await this.readAll(results)).flat();
      } catch (error) {
        return error as StatusError;
      }
    });
  }
}
