// Reads the values that decide a shape or a branch.
import { invalid, sizeOf, type Tensor } from '../../sdk/index.js';
import { checkArray } from './heap.js';

/** On a parallel device, every part must have the same values. */
export function readInts(tensor: Tensor): number[] {
  const ctx = tensor.context;
  const { components, hasLayouts } = ctx.device(tensor.backingDevice, () => ctx.currentDevice());
  const num = hasLayouts ? 0 : components.length;
  checkArray('the values of an input', sizeOf(tensor.shape));
  // A wrapper's tensor that has no values has no parts either, and reading it says why.
  if (num === 0 || tensor.failed) return Array.from(tensor.dataSync() as ArrayLike<unknown>, Number);
  // The parts are only compared. Unpack them detached, or a function on uneven shards would refuse it as a collective.
  const unpack = (): Tensor[] => ctx.device(tensor.device, () => ctx.execute('UnpackParts', [tensor], { num }));
  const [first, ...others] = ctx.detached(() => ctx.tidy(() => unpack().map(readInts), { spareDevices: true }));
  if (others.every((values) => values.join() === first.join())) return first;
  throw invalid(
    'an input that decides its shape or its branch differs between the replicas. Give them equal shards, or use one device.',
  );
}
