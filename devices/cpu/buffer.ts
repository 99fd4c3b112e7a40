// A CPU device's payload.
import type { StatusError } from '../../sdk/index.js';
import type { Engine } from './engine.js';
import type { Block } from './heap.js';

export class CpuBuffer {
  /** The last command that writes it. */
  ticket = 0;
  /** The poison, known once that command is done. */
  error: StatusError | undefined = undefined;
  /** The SDK's hold, and one for each command of another device that reads it. */
  holds = 1;

  /** Strings stay in JavaScript; all else has a block. */
  constructor(
    readonly engine: Engine,
    readonly block: Block | undefined,
    readonly strings?: string[],
  ) {}
}
