// One call of an op, as the stages of dispatch pass it on.
import type { TensorData } from '../base/dtype.js';
import type { TensorSpec } from '../base/shape.js';
import type { Attrs } from '../contract/attrs.js';
import type { Program } from '../contract/device.js';
import type { OpSpec } from '../contract/op.js';
import type { Signature } from '../ops/signature.js';
import type { TensorHandle } from './handle.js';
import type { Runtime } from './runtime.js';

export interface Call {
  readonly runtime: Runtime;
  readonly signature: Signature;
  /** Borrowed. */
  readonly inputs: readonly TensorHandle[];
  readonly attrs: Attrs;
  /** Inputs that were made for this call, and end with it. */
  readonly temporaries: readonly TensorHandle[];
  /** Positions of inputs that the caller will let go of at once. One that nothing else holds is donated. */
  readonly donations?: ReadonlySet<number>;
  /** What a custom device has compiled, to be run in place of its `execute`. */
  readonly program?: Program;
}

/** A call as a physical device gets it. The payloads are filled in once the inputs are there. */
export interface DescribedOp extends OpSpec {
  readonly inputs: readonly (TensorSpec & { payload: unknown; value: TensorData | undefined; donated?: boolean })[];
}
