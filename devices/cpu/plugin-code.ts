// Plugins' op records and kernels on a CPU device's thread.
import {
  checkResults,
  KernelStates,
  loadModule,
  sizeOf,
  type KernelCode,
  type NumericData,
  type OpRecord,
  type TensorData,
} from '../../sdk/index.js';
import { unpackCall, type LoadCommand, type PluginCommand } from './commands.js';
import type { Located } from './kernel.js';
import type { Machine } from './machine.js';
import { kernelFor } from './select.js';

export class PluginCode {
  /** A failure to load is reported by every call of that code. */
  readonly #loaded = new Map<number, Promise<unknown>>();
  readonly states: KernelStates;

  constructor(
    readonly machine: Machine,
    device: string,
  ) {
    this.states = new KernelStates(device);
  }

  load([, id, source]: LoadCommand): void {
    const loading = loadModule(source);
    loading.catch(() => undefined);
    this.#loaded.set(id, loading);
  }

  async run([kind, id, packed]: PluginCommand): Promise<void> {
    const code = await this.#loaded.get(id);
    const { machine } = this;
    machine.bufferTo(packed[1]);
    const call = unpackCall(packed, code as OpRecord);
    if (kind === 'op') {
      for (const step of kernelFor(call.record, call).plan(call, machine)) step.run(0, step.units);
      return;
    }
    const viewOf = ({ dtype, shape, address }: Located): NumericData => machine.view(dtype, address, sizeOf(shape));
    const inputs = call.inputs.map((input) => ({
      dtype: input.dtype,
      shape: input.shape,
      value: input.value,
      payload: input.value ? undefined : viewOf(input),
    }));
    // A kernel that writes into these, and returns them, saves a copy.
    const outputs = call.outputs.map((output) => ({
      dtype: output.dtype,
      shape: output.shape,
      payload: viewOf(output),
    }));
    const op = { name: call.name, attrs: call.attrs, inputs, outputs };
    const results: TensorData[] = checkResults(op, await this.states.run(code as KernelCode<unknown>, op));
    outputs.forEach(
      ({ payload }, i) => payload === results[i] || (payload as Float32Array).set(results[i] as Float32Array),
    );
  }
}
