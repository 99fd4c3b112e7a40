// Puts ops on the tapes that are recording.
import { isFloat } from '../base/dtype.js';
import { LIMITS } from '../base/limits.js';
import { StatusError } from '../base/status.js';
import type { OpRecord } from '../contract/op.js';
import type { Call } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import { disposeAll, type TensorHandle } from '../core/handle.js';
import type { Recorder, Scope } from '../core/scope.js';
import type { TapeNode } from '../core/tape-node.js';
import { stopsGradients } from '../ops/records/shared/signature.js';
import { Entry, nodeOf, type Backward, type TapedOp } from './entry.js';
import { backwardOf } from './gradients.js';

/** What one tape knows. */
export interface TapeLog {
  readonly watched: WeakSet<TapeNode>;
  /** In program order. */
  readonly entries: Set<Entry>;
  /** It records no more. */
  spent: boolean;
  /** Told of each input before it is looked for among the watched. */
  meet?(input: TensorHandle): void;
}

/** One `record` or `pause` block. For each tape, the innermost block that has not ended decides. */
export class Recording implements Recorder {
  ended = false;

  constructor(
    readonly log: TapeLog,
    readonly paused: boolean,
    readonly outer: Recording | undefined,
  ) {}

  recordCall({ signature, inputs, attrs }: Call, outputs: readonly TensorHandle[], device: Driver): void {
    const backward = backwardOf(signature, attrs, device);
    record(this, { name: signature.name, device, backward, flow: flowOf(signature.record) }, inputs, outputs);
  }

  /** The gradient of a copy is the upstream one, which then lands on the source's device like any other. */
  recordCopy(source: TensorHandle, copy: TensorHandle): void {
    const backward: Backward = (_inputs, _outputs, [upstream]) => [() => upstream];
    record(this, { name: 'Copy', device: copy.storage.device, backward }, [source], [copy]);
  }
}

/** The innermost block. Only tapes set a scope's recorder. */
export function recordingIn({ recorder }: Scope): Recording | undefined {
  return recorder as Recording | undefined;
}

export function activeLogs(innermost: Recording): TapeLog[] {
  const paused = new Map<TapeLog, boolean>();
  for (let block: Recording | undefined = innermost; block; block = block.outer) {
    if (!block.ended && !paused.has(block.log)) paused.set(block.log, block.paused);
  }
  return [...paused.keys()].filter((log) => !paused.get(log) && !log.spent);
}

export function isRecording(innermost: Recording | undefined): boolean {
  return innermost !== undefined && activeLogs(innermost).length > 0;
}

export function isWatched(tensor: TensorHandle, log: TapeLog): boolean {
  log.meet?.(tensor);
  const { node, storage } = tensor;
  return storage.cell?.trainable === true || (node !== undefined && log.watched.has(node));
}

/** @param extra Tensors that `backward` needs besides the inputs. It gets them after those. */
export function record(
  recording: Recording,
  op: TapedOp,
  inputs: readonly TensorHandle[],
  outputs: readonly TensorHandle[],
  extra: readonly TensorHandle[] = [],
): Entry[] {
  const differentiable = outputs.filter(({ dtype }) => isFloat(dtype));
  if (differentiable.length === 0) return [];
  return activeLogs(recording).flatMap((log) => {
    for (const input of inputs) {
      log.meet?.(input);
      if (input.storage.cell?.trainable) log.watched.add(nodeOf(input));
    }
    if (!inputs.some(({ node }) => node && log.watched.has(node))) return [];
    if (log.entries.size >= LIMITS.tapeLength) {
      disposeAll(outputs);
      throw new StatusError(
        'RESOURCE_EXHAUSTED',
        `the tape would hold over ${LIMITS.tapeLength} ops. Use a new tape for each step, and pause it where no gradient is needed.`,
      );
    }
    for (const output of differentiable) log.watched.add(nodeOf(output));
    return new Entry(log.entries, op, [...inputs, ...extra], outputs);
  });
}

function flowOf(op: OpRecord): TapedOp['flow'] {
  if (!op.gradient) return 'refuses';
  if (op.gradient === stopsGradients) return 'stops';
  // Its third parameter says which outputs have a gradient.
  return op.gradient.length > 2 ? 'selects' : undefined;
}
