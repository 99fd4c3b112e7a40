// Records of the ops that make and open the tensors of a group, such as a parallel device.
import { ALL_TYPES } from '../base/dtype.js';
import { formatSpec, sameShape, type TensorSpec } from '../base/shape.js';
import { invalid } from '../base/status.js';
import { attr } from '../contract/attrs.js';
import { defineOp, type OpRecord } from '../contract/op.js';
import type { Tensor } from '../contract/tensor.js';
import { call, callAll } from './functions/call.js';

/** The spec of a tensor made of `parts`: -1 on each axis where they differ. */
export function specOfParts(parts: readonly TensorSpec[]): TensorSpec {
  const { dtype } = parts[0];
  let { shape } = parts[0];
  for (let k = 1; k < parts.length; k++) {
    const part = parts[k];
    if (part.dtype !== dtype || part.shape.length !== shape.length) {
      throw invalid(
        `the parts are ${parts.map(formatSpec).join(', ')}. Give them one dtype and one rank; only their lengths may differ.`,
      );
    }
    if (!sameShape(shape, part.shape)) shape = shape.map((length, axis) => (length === part.shape[axis] ? length : -1));
  }
  return { dtype, shape };
}

export const GROUP_OPS: readonly OpRecord[] = [
  defineOp({
    name: 'PackParts',
    role: 'group',
    inputs: [{ name: 'parts', type: 'T', count: 'N' }],
    attrs: { T: attr.type(ALL_TYPES), N: attr.int(undefined, 1) },
    infer: ({ inputs }) => [specOfParts(inputs)],
    gradient({ inputs }, upstream) {
      let parts: Tensor[] | undefined;
      return inputs.map((_, k) => () => (parts ??= callAll('UnpackParts', upstream, { num: inputs.length }))[k]);
    },
  }),
  // On a device without layouts it changes nothing.
  defineOp({
    name: 'Relayout',
    role: 'view',
    inputs: [{ name: 'values', type: 'T' }],
    attrs: {
      T: attr.types(ALL_TYPES),
      // One for each value, joined by semicolons.
      layouts: attr.string(),
      // `complete` leaves no sum partial. `lazy` only splits further, and only where that gathers nothing.
      mode: attr.oneOf(['exact', 'complete', 'lazy'], 'exact'),
      cause: attr.string('Relayout'),
    },
    infer: ({ inputs }) => inputs.map(({ dtype, shape }) => ({ dtype, shape })),
    gradient: (_op, upstream, arrived) => upstream.map((dy, i) => (arrived[i] ? () => dy : null)),
  }),
  defineOp({
    name: 'UnpackParts',
    role: 'group',
    inputs: [{ name: 'value', type: 'T' }],
    attrs: { T: attr.type(ALL_TYPES), num: attr.count(1) },
    infer: ({ inputs: [{ dtype, shape }], attrs }) => Array.from({ length: attrs.num }, () => ({ dtype, shape })),
    gradient: (_op, upstream) => [() => call('PackParts', upstream)],
  }),
];
