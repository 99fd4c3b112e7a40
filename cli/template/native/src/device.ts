// A device over a C driver. Its kernels only queue commands, and a payload is an address in the card's memory.
import {
  allocate,
  defineDevice,
  invalid,
  sameShape,
  sizeOf,
  StatusError,
  type Kernel,
  type NumericData,
  type PhysicalDevice,
  type Shape,
  type TensorSpec,
} from 'tensoryard/plugin';
import { COMMAND, driver } from './driver.js';

export interface DeviceOptions {
  /** Default: `__TYPE__:0`. */
  readonly name?: string;
  /** The size of the card's memory, below 4 GiB. Default: 256 MiB. */
  readonly memoryBytes?: number;
}

const isWide = ({ dtype }: TensorSpec): number => Number(dtype === 'float32');

/** The card broadcasts by repeating an input, which is right if that has the last axes of the output. */
const repeatsTo = (shape: Shape, whole: Shape): boolean => sameShape(shape, whole.slice(whole.length - shape.length));

export default function createDevice({
  name = '__TYPE__:0',
  memoryBytes = 2 ** 28,
}: DeviceOptions = {}): PhysicalDevice<number> {
  if (!(memoryBytes >= 2 && memoryBytes < 2 ** 32))
    throw invalid(`memoryBytes is ${memoryBytes}. Give a size below 4 GiB.`);
  let card = 0;

  function alloc({ shape }: TensorSpec): number {
    const address = sizeOf(shape) * 2 > memoryBytes ? -1 : driver.alloc(card, sizeOf(shape));
    if (address >= 0) return address;
    // The SDK frees what it can spare, and tries again.
    throw new StatusError('RESOURCE_EXHAUSTED', `the card has no room for ${sizeOf(shape)} elements.`);
  }

  const map = (command: number): Kernel<number> => ({
    supports: ({ inputs, outputs: [y] }) =>
      inputs.every((x) => repeatsTo(x.shape, y.shape)) || 'it cannot broadcast so',
    run({ inputs, outputs: [y] }) {
      const [a, b = a] = inputs;
      // Each element is read before it is written, so a donated input of the output's shape can take the result.
      const out = inputs.find((x) => x.donated && sameShape(x.shape, y.shape))?.payload ?? alloc(y);
      driver.launch(card, command, out, a.payload, b.payload, sizeOf(y.shape), sizeOf(a.shape), sizeOf(b.shape), 0);
      return [out];
    },
  });

  return defineDevice<number>({
    name,
    dtypes: ['float32', 'bfloat16'],
    // It takes float32 tensors, but keeps only 16 bits of each element.
    precision: { float32: 'bfloat16' },
    properties: { model: '__NAME__', driver: 'driver.c', memoryBytes },
    separateMemory: true,
    open() {
      card = driver.open(Math.floor(memoryBytes / 2));
      if (!card) throw new StatusError('RESOURCE_EXHAUSTED', `there is no room for ${memoryBytes} bytes.`);
    },
    copyIn(tensor) {
      const address = alloc(tensor);
      if (driver.upload(card, address, tensor.data as NumericData, tensor.data.length, isWide(tensor))) return address;
      driver.free(card, address);
      throw new StatusError('RESOURCE_EXHAUSTED', 'the host has no room to stage the upload.');
    },
    copyOut(address, spec) {
      const data = allocate(spec.dtype, sizeOf(spec.shape)) as NumericData;
      driver.download(card, address, data, data.length, isWide(spec));
      return data;
    },
    kernels: {
      AddV2: map(COMMAND.add),
      Sub: map(COMMAND.sub),
      Mul: map(COMMAND.mul),
      RealDiv: map(COMMAND.div),
      Neg: map(COMMAND.neg),
      Relu: map(COMMAND.relu),
      // Both dtypes are stored alike, and an output may be an input's payload.
      Cast: { run: ({ inputs: [x] }) => [x.payload] },
      MatMul: {
        run({ inputs: [a, b], outputs: [y], attrs: { transpose_a, transpose_b } }) {
          const [out, depth] = [alloc(y), a.shape[transpose_a ? 0 : 1]];
          const transposed = Number(transpose_a) + 2 * Number(transpose_b);
          driver.launch(card, COMMAND.matMul, out, a.payload, b.payload, y.shape[0], y.shape[1], depth, transposed);
          return [out];
        },
      },
    },
    sync: () => void driver.sync(card),
    release: (address) => void driver.free(card, address),
    memory: () => ({ usedBytes: 2 * driver.used(card) }),
    dispose() {
      if (card) driver.close(card);
      card = 0;
    },
  });
}
