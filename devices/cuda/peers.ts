// Direct copies between CUDA devices. Each device has its own thread and stream, and events order the two streams:
// the copy waits for the lender's work, and the lender's later work waits for the copy.
import { bytesOf, type TensorSpec } from '../../sdk/index.js';
import { C } from './api.js';
import type { CudaTensor, Engine } from './engine.js';
import { resultOf } from './native.js';

export interface Loan {
  readonly address: number;
  readonly context: number;
  readonly event: number;
}

export class Peers {
  copiedBytes = 0;
  /** Tensors that another device may be reading. */
  lent = 0;
  /**
   * A stream waits for the event's latest recording at the time of the call, so one event serves all copies. Another thread may
   * use it at any time, so it is never destroyed.
   */
  event: number | undefined;
  readonly #reached = new Set<number>();

  constructor(
    readonly engine: Engine,
    readonly context: number,
  ) {}

  /** The other device cannot learn of a failure later, so this waits for the tensor's pending checks. */
  lend(tensor: CudaTensor): Loan {
    this.engine.checks.waitFor(tensor);
    const event = this.#record();
    this.lent++;

    return { address: tensor.block.address, context: this.context, event };
  }

  borrow({ address, context, event }: Loan, spec: TensorSpec): { payload: CudaTensor; receipt: number } {
    const [{ cu, stream }, bytes] = [this.engine, bytesOf(spec)];
    // Where cards cannot reach each other this fails, and the driver copies by way of the host.
    if (context !== this.context && !this.#reached.has(context)) cu.raw.cuCtxEnablePeerAccess(context, 0);
    this.#reached.add(context);
    let receipt!: number;
    const [payload] = this.engine.produce({ inputs: [], outputs: [spec] }, [], (_, [to]) => {
      cu.cuStreamWaitEvent(stream.handle, event, 0);
      if (bytes > 0) cu.cuMemcpyPeerAsync(to, this.context, address, context, bytes, stream.handle);
      receipt = this.#record();
      stream.pace(1, 0);
    });
    this.copiedBytes += bytes;
    return { payload, receipt };
  }

  reclaim(receipt: number | undefined): void {
    this.lent--;
    if (receipt !== undefined) this.engine.cu.cuStreamWaitEvent(this.engine.stream.handle, receipt, 0);
  }

  #record(): number {
    const { cu, stream } = this.engine;
    this.event ??= resultOf(cu.cuEventCreate, C.CU_EVENT_DISABLE_TIMING);
    cu.cuEventRecord(this.event, stream.handle);
    return this.event;
  }
}
