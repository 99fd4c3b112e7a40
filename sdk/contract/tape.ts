// Gradient tapes and custom gradients, as programs see them.
import type { Tensor, Variable } from './tensor.js';

export interface TapeOptions {
  /** Allows more than one `gradient` call. */
  readonly persistent?: boolean;
}

export interface GradientOptions {
  /** The gradient of each target. Null, or none, stands for ones. */
  readonly upstream?: Tensor | readonly (Tensor | null)[];
  /** What a source gets if no target depends on it. Default: `null`. */
  readonly unconnected?: 'null' | 'zero';
}

export type Source = Tensor | Variable;

/** Records ops on watched tensors and trainable variables. What it keeps of an op goes when that op's results do. */
export interface Tape extends Disposable {
  /** Records the ops that use `sources` from now on. Only floats can be watched. */
  watch(...sources: readonly (Source | readonly Source[])[]): void;
  /** Records while `fn` runs, across its awaits, and returns its result. */
  record<T>(fn: () => T): T;
  /** Keeps what `fn` does off this tape. */
  pause<T>(fn: () => T): T;
  /** The gradient of the sum of `targets`, for each source and on that source's device. */
  gradient(
    targets: Tensor | readonly Tensor[],
    sources: readonly Source[],
    options?: GradientOptions,
  ): (Tensor | null)[];
  gradient(targets: Tensor | readonly Tensor[], source: Source, options?: GradientOptions): Tensor | null;
  /** Frees what the tape keeps. One that is not persistent does so at its `gradient` call. */
  dispose(): void;
}

export interface CustomGradient<Value extends Tensor | readonly Tensor[]> {
  readonly value: Value;
  /** Intermediate results that `gradient` needs. All others are freed when `forward` returns. */
  readonly save?: readonly Tensor[];
  /** One gradient per input, or null, from one upstream gradient per output. */
  gradient(
    upstream: readonly Tensor[],
    forward: {
      readonly inputs: readonly Tensor[];
      readonly outputs: readonly Tensor[];
      readonly saved: readonly Tensor[];
    },
  ): readonly (Tensor | null)[];
}
