// Getting and giving up memories. Each reserves gigabytes of address space, which only the collector frees.
import { StatusError } from '../../sdk/index.js';
import { reserveAddressSpace } from '../worker/index.js';
import { MAX_PAGES, PAGE_BYTES } from './machine.js';

/** V8 on a 64-bit system puts guard regions around a memory's 4 GiB. */
const RESERVED_BYTES = 10 * 2 ** 30;
const MAX_IDLE = 32;
/** A memory never shrinks, so a larger one is not used again. */
const MAX_IDLE_BYTES = 128 << 20;
/** V8 starts a full collection once array buffers have grown by 64 MiB. */
const BALLAST_BYTES = 128 << 20;

/** Shared by all contexts, until the collector gets to them. */
const idle: WeakRef<WebAssembly.Memory>[] = [];

/** A memory of at least `bytes`, whose contents are arbitrary. */
export function takeMemory(bytes: number): WebAssembly.Memory {
  const pages = Math.ceil(bytes / PAGE_BYTES);
  const create = (): WebAssembly.Memory => new WebAssembly.Memory({ initial: pages, maximum: MAX_PAGES, shared: true });
  try {
    let memory: WebAssembly.Memory | undefined;
    while (!memory && idle.length > 0) memory = idle.pop()!.deref();
    memory ??= reserveAddressSpace('a CPU device', RESERVED_BYTES, create);
    const missing = pages - memory.buffer.byteLength / PAGE_BYTES;
    if (missing > 0) memory.grow(missing);
    return memory;
  } catch (cause) {
    if (cause instanceof StatusError) throw cause;
    const message =
      'the system gave no WebAssembly memory. Close unused contexts, or raise the limit on virtual memory (ulimit -v).';
    throw new StatusError('RESOURCE_EXHAUSTED', message, { cause });
  }
}

/** No thread may use `memory` any more. */
export function returnMemory(memory: WebAssembly.Memory): void {
  if (idle.length < MAX_IDLE && memory.buffer.byteLength <= MAX_IDLE_BYTES) idle.push(new WeakRef(memory));
}

/**
 * Call it after dropping a memory. V8 does not count shared memory towards its next collection, so a quiet thread might
 * never free it. A large array buffer does count, and takes no physical memory while it is untouched.
 */
export function promptCollector(): void {
  setImmediate(() => {
    try {
      new ArrayBuffer(BALLAST_BYTES);
    } catch {
      // Before it gave up, V8 collected all that it could.
    }
  }).unref();
}
