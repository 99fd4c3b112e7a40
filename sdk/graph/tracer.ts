// Records what the dispatcher would have asked of devices. Placement, decomposition and fallback happen as always.
import { decodeData, type DType } from '../base/dtype.js';
import { StatusError } from '../base/status.js';
import type { CopyPolicy } from '../contract/context.js';
import { HOST_VALUE, type GraphInput } from '../contract/graph.js';
import type { Call, DescribedOp } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import type { CallHook, Executor, Traceable } from '../core/executor.js';
import { disposeAll, isTraced, TensorHandle } from '../core/handle.js';
import type { Request } from '../core/registry.js';
import type { Runner } from '../core/runners.js';
import type { Runtime } from '../core/runtime.js';
import { newCell, type Cell, type Storage } from '../core/storage.js';
import { describeCall, isRagged, variesByPart } from '../dispatch/check.js';
import { executeOn } from '../dispatch/dispatcher.js';
import { EAGER } from '../dispatch/eager.js';
import { fold, isIntegerArithmetic, rememberResults } from '../dispatch/fold.js';
import { copyTo, residentOn } from '../dispatch/transfer.js';
import { GraphBuilder } from './builder.js';
import { TracedVariables } from './traced-variables.js';

export class Tracer implements Executor {
  /** The stand-ins for JavaScript state, by that state. */
  readonly hooks = new Map<object, CallHook>();
  readonly builder: GraphBuilder;
  /** A variable was made, so the graph holds its first assignment and is good for one call only. */
  madeVariables = false;
  /** The variables that `remat` has read a second time. */
  readonly readAgain: Cell[] = [];
  #variables: TracedVariables;
  #recomputations = 0;

  constructor(
    readonly runtime: Runtime,
    readonly isDry = false,
  ) {
    this.builder = new GraphBuilder(runtime);
    this.#variables = new TracedVariables(this.builder);
  }

  get trace(): object {
    return this.builder.scope;
  }

  get mayNotRun(): boolean {
    return this.isDry || this.builder.regionDepth > 0;
  }

  /** Puts the writes to variables in the graph. */
  finish(): void {
    this.#variables.flush();
  }

  /** Frees what a trace that has failed was holding. */
  abandon(): void {
    this.builder.rehearse(() => this.#variables.flush());
    disposeAll([...this.builder.constants.values()]);
  }

  resolve<T>(state: Traceable<T>): T {
    if (!this.hooks.has(state)) this.hooks.set(state, state.standIn());
    return this.hooks.get(state) as T;
  }

  recompute<T>(ops: () => T): T {
    const { builder } = this;
    const outer = builder.recomputation;
    builder.recomputation = ++this.#recomputations;
    try {
      return ops();
    } finally {
      builder.recomputation = outer;
    }
  }

  requireEager(message: string): never {
    throw new StatusError('FAILED_PRECONDITION', message);
  }

  createCell(dtype: DType): Cell {
    this.madeVariables = true;
    return newCell(dtype);
  }

  cellOf(handle: TensorHandle): Cell {
    return this.#variables.cellOf(handle);
  }

  kernel(call: Call, op: DescribedOp, device: Driver, { kernel }: Pick<Runner, 'kernel'>): TensorHandle[] {
    // These may go on to decide a shape.
    if (isIntegerArithmetic(call, op)) return fold(call, op, device);
    const { builder } = this;
    const inputs = op.inputs.map(({ dtype, shape, value }, i): GraphInput => {
      if (value) return { id: HOST_VALUE, dtype, shape, value };
      const { isVirtual, known } = call.inputs[i].storage;
      using local = new TensorHandle(dtype, shape, residentOn(call.inputs[i], device));
      return isVirtual && known?.length === 1
        ? builder.useScalar(local, decodeData(dtype, known)[0])
        : builder.use(local);
    });
    const hasEffects = call.signature.hasEffects(op);
    const outputs = op.outputs.map((spec) => builder.standIn(spec, device));
    return builder.add({ kind: 'kernel', name: op.name, attrs: op.attrs, device, inputs, hasEffects, kernel }, outputs);
  }

  /** A traceable device gets the op now. It then runs ops on its components, which are traced. */
  custom(call: Call, device: Driver, request: Request | undefined, policy: CopyPolicy): TensorHandle[] {
    const run = (): TensorHandle[] => EAGER.custom(call, device, request, policy);
    const { builder } = this;
    const { signature, attrs } = call;
    for (const { storage } of call.inputs) if (storage.cell) builder.variables.add(storage.cell);
    const isCollective =
      signature.role === 'group' && signature.name !== 'PackParts' && signature.name !== 'UnpackParts';
    if (device.custom.traceable && (!isCollective || builder.isRehearsing)) return run();
    if (signature.name === 'VarHandleOp') {
      this.madeVariables = true;
      return this.runtime.untraced(run);
    }
    if (call.inputs.some(({ dtype }) => dtype === 'resource')) this.#variables.flush();
    const inputs = call.inputs.map((input, i) => {
      const value = signature.isHostInput(i, call.inputs.length) ? input.storage.known : undefined;
      return { ...builder.use(input), value };
    });
    const node = {
      kind: 'custom',
      name: signature.name,
      attrs,
      device,
      inputs,
      hasEffects: !device.custom.traceable,
      request,
      policy,
    } as const;
    const templates = this.#rehearse(() => (device.custom.traceable ? run() : this.#outputsOf(call, device)));
    try {
      // A device that compiles would otherwise see the dtype inside a stretch.
      const unstored = device.unstoredTypeOf({ inputs, outputs: templates });
      if (unstored) throw device.cannotStore(unstored);
      // A mesh's collective stays where it was planned: merged or run early, a gathered weight would be held for the whole step.
      const outputs = device.hasLayouts
        ? this.recompute(() => builder.add(node, templates))
        : builder.add(node, templates);
      outputs.forEach((output, i) => builder.inheritValues(output, templates[i]));
      if (signature.record.reference && !variesByPart(call)) rememberResults(call, describeCall(call), outputs);
      return outputs;
    } finally {
      disposeAll(templates);
    }
  }

  /** The group falls back on copies and arithmetic, which a graph can hold. */
  collective(): undefined {
    return undefined;
  }

  /** A real tensor is copied now, and becomes a constant. */
  copy(tensor: TensorHandle, device: Driver, mirror: boolean): Storage {
    if (tensor.storage.origin !== 'traced' && !this.isDry) return EAGER.copy(tensor, device, mirror);
    return this.#addCopy(tensor, device, false).storage;
  }

  copyOntoCustom(tensor: TensorHandle, device: Driver, literal: boolean): TensorHandle {
    if (tensor.storage.device === device && isTraced(tensor)) return tensor.share();
    const copyNow = (): TensorHandle => EAGER.copyOntoCustom(tensor, device, literal);
    if (device.custom.traceable) return copyNow();
    return isTraced(tensor) || this.isDry ? this.#addCopy(tensor, device, literal) : this.runtime.untraced(copyNow);
  }

  /** A copy of a stand-in onto a physical device, or onto a custom one that gets it on every call. */
  #addCopy(tensor: TensorHandle, device: Driver, literal: boolean): TensorHandle {
    const { builder } = this;
    const earlier = builder.originalOf(tensor, device);
    if (earlier) return earlier;
    using template = this.#rehearse(() => {
      if (!device.over) return builder.standIn(tensor, device);
      return builder.wrap(copyTo(builder.below(tensor, device), device.over, literal), device);
    });
    const [copy] = builder.add(
      { kind: 'copy', name: 'Copy', attrs: {}, device, inputs: [builder.use(tensor)], hasEffects: false, literal },
      [template],
    );
    builder.noteCopy(tensor, copy);
    builder.inheritValues(copy, template);
    builder.inheritValues(copy, tensor);
    return copy;
  }

  copyOffCustom(tensor: TensorHandle): TensorHandle {
    if (tensor.storage.origin !== 'traced') return EAGER.copyOffCustom(tensor);
    const { builder } = this;
    const { device } = tensor.storage;
    using template = device.over
      ? builder.below(tensor, device).share()
      : builder.standIn(tensor, this.runtime.devices.host);
    const node = {
      kind: 'copy',
      name: 'Copy',
      attrs: {},
      device: template.storage.device,
      inputs: [builder.use(tensor)],
      hasEffects: false,
    } as const;
    const [below] = builder.add(node, [template]);
    builder.inheritValues(below, template);
    builder.inheritValues(below, tensor);
    return below;
  }

  /** Stand-ins for what the device would give. A wrapper is taken to pass the op on. */
  #outputsOf(call: Call, device: Driver): TensorHandle[] {
    const { builder, runtime } = this;
    if (!device.over || device.backing.components.length === 0) {
      const outputs = variesByPart(call) ? undefined : describeCall(call).outputs;
      if (outputs && !outputs.some(isRagged)) return outputs.map((spec) => builder.standIn(spec, device));
      throw builder.cannotTrace(`the shapes of its outputs on ${device.label} are unknown until it runs.`);
    }
    const inputs = call.inputs.map((input) => builder.below(input, device));
    const outputs = executeOn(
      runtime,
      call.signature.name,
      inputs,
      call.attrs,
      runtime.devices.requestFor(device.over.name),
    );
    return outputs.map((output) => (output.backing === device.backing ? builder.wrap(output, device) : output));
  }

  /** Runs ops only to learn the shapes and places of their outputs. */
  #rehearse<T>(ops: () => T): T {
    const variables = this.#variables;
    this.#variables = variables.forRehearsal();
    try {
      return this.builder.rehearse(() => {
        const result = ops();
        this.#variables.flush();
        return result;
      });
    } finally {
      this.#variables = variables;
    }
  }
}
