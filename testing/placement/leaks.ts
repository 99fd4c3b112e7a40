// Finds the tensors that a block made and left alive, and the lines that made them.
import { types } from 'node:util';
import {
  isTensor,
  isVariable,
  type Context,
  type Tensor,
  type TensorSpec,
  type TensorTracker,
} from '../../sdk/index.js';

export interface Leak extends TensorSpec {
  readonly device: string;
  /** The program's frames of the stack that made it, innermost first. */
  readonly site: string;
}

const MAX_FRAMES = 4;

/** The build keeps each entry and chunk of the package in or below the folder of `index.js`. A CommonJS bundle has no URL. */
function ownFiles(): string[] {
  if (!import.meta.url) return [];
  const { href, pathname } = new URL('.', import.meta.url.replace(/\/(chunks|testing)\/(?=[^/]+$)/, '/'));
  return [href, decodeURI(pathname)];
}

function programFrames(stack: string): string {
  const foreign = [...ownFiles(), 'node:', '<anonymous>)', '/node_modules/@vitest/'];
  const frames = stack.split('\n').filter((frame) => !foreign.some((part) => frame.includes(part)));
  return frames
    .slice(0, MAX_FRAMES)
    .map((frame) => frame.trim())
    .join('\n');
}

/** The tensors and variable handles in a block's result, which are the caller's rather than leaked. */
function returnedTensors(result: unknown): Set<unknown> {
  const reached = new Set([result]);
  for (const value of reached) {
    if (typeof value !== 'object' || value === null || ArrayBuffer.isView(value) || isTensor(value)) continue;
    const isCollection = types.isMap(value) || types.isSet(value);
    const items = isVariable(value) ? [value.handle] : isCollection ? value.values() : Object.values(value);
    for (const item of items) reached.add(item);
  }
  return reached;
}

/** A context's tracker sees every task's tensors, so this tracks only while the block's own code is running. */
export class LeakFinder {
  readonly #made: { readonly tensor: Tensor; readonly site: string }[] = [];
  #tracker: TensorTracker | undefined;

  constructor(readonly ctx: Context) {}

  resume(): void {
    this.#tracker ??= this.ctx.trackTensors();
  }

  pause(): void {
    for (const entry of this.#tracker?.live() ?? []) this.#made.push(entry);
    this.#tracker?.stop();
    this.#tracker = undefined;
  }

  end(result: unknown): Leak[] {
    this.pause();
    const spared = returnedTensors(result);
    return this.#made
      .filter(({ tensor }) => !tensor.disposed && !spared.has(tensor))
      .map(({ tensor: { dtype, shape, device }, site }) => ({ dtype, shape, device, site: programFrames(site) }));
  }
}
