// Where an op goes and why, as `ctx.explain` and observers report it.

/** `fallback` comes from the chosen device declining the op, which is a later step. */
export type PlacementReason = 'scope' | 'input' | 'resource' | 'pin' | 'default' | 'soft' | 'fallback';

export interface InputCopy {
  /** The input's position. */
  readonly input: number;
  readonly from: string;
  readonly to: string;
  readonly bytes: number;
}

/** Data that moves between the devices of a mesh. */
export interface PlannedCollective {
  readonly kind: 'allReduce' | 'allGather' | 'reduceScatter' | 'allToAll' | 'broadcast';
  /** The mesh axis. Several are joined by `*`. */
  readonly axis: string;
  /** The largest buffer on one device: what it holds before the collective, or after an all-gather. */
  readonly bytes: number;
  /** What needed it. */
  readonly cause: string;
}

/** What a device whose tensors have layouts adds to an op's explanation. */
export interface LayoutNotes {
  /** Those of the op and of all that it leads to. */
  readonly collectives?: readonly PlannedCollective[];
  /** As text, such as `[data,_]`. An ordinary tensor has none. */
  readonly layouts?: Readonly<Record<'inputs' | 'outputs', readonly (string | undefined)[]>>;
}

export interface Explanation extends LayoutNotes {
  readonly op: string;
  /** The full name that the scope asked for. Empty outside any scope. */
  readonly requested: string;
  /** The full name of the device that runs the op. */
  readonly device: string;
  readonly reason: PlacementReason;
  /** By a kernel, by the op's decomposition, by a custom device's `execute`, or by the SDK without the device. */
  readonly by: 'kernel' | 'decomposition' | 'custom' | 'sdk';
  /** After a fallback: the device that was chosen first, why it declined, and the bytes of output that go back to it. */
  readonly declined?: { readonly device: string; readonly why: string; readonly bytesBack: number };
  /** Inputs that are copied. One that already has a mirror on the device is not. */
  readonly copies: readonly InputCopy[];
  /** What it leads to: the op below a wrapper, the op on each component, or the steps of a decomposition. */
  readonly children: readonly Explanation[];
}

export type Observer = (placement: Explanation) => void;
