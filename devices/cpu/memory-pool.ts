// Idle memories, shared by all contexts. Each reserves gigabytes of address space, which the collector frees late.
import { StatusError } from '../../sdk/index.js';
import { MAX_PAGES, PAGE_BYTES } from './machine.js';

const MAX_IDLE = 32;
/** A memory never shrinks, so a larger one is left to the collector. */
const MAX_IDLE_BYTES = 128 << 20;

const idle: WebAssembly.Memory[] = [];

/** A memory of at least `bytes`, with anything in it. */
export function takeMemory(bytes: number): WebAssembly.Memory {
  const pages = Math.ceil(bytes / PAGE_BYTES);
  try {
    const memory = idle.pop() ?? new WebAssembly.Memory({ initial: pages, maximum: MAX_PAGES, shared: true });
    const missing = pages - memory.buffer.byteLength / PAGE_BYTES;
    if (missing > 0) memory.grow(missing);
    return memory;
  } catch (cause) {
    const message =
      'the system gave no WebAssembly memory. Close unused contexts, or raise the limit on virtual memory (ulimit -v).';
    throw new StatusError('RESOURCE_EXHAUSTED', message, { cause });
  }
}

/** No thread may use `memory` any more. */
export function returnMemory(memory: WebAssembly.Memory): void {
  if (idle.length < MAX_IDLE && memory.buffer.byteLength <= MAX_IDLE_BYTES) idle.push(memory);
}
