// A device that owns its storage, over a driver whose calls are asynchronous, as those of most hardware are.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { defineDevice, sameShape, sizeOf, StatusError } from 'tensoryard/plugin';
import { isMain } from './is-main.mjs';

/** Stands for a vendor's library: numbered float buffers in a limited memory, and commands that take time. */
class Board {
  #buffers = new Map();
  #next = 1;
  usedBytes = 0;

  static async connect(capacity) {
    await nextTurn();
    return Object.assign(new Board(), { capacity });
  }

  /** Zero if there is no room. */
  malloc(length) {
    if (this.usedBytes + 4 * length > this.capacity) return 0;
    this.usedBytes += 4 * length;
    this.#buffers.set(this.#next, new Float32Array(length));
    return this.#next++;
  }

  free(id) {
    this.usedBytes -= this.#buffers.get(id).byteLength;
    this.#buffers.delete(id);
  }

  async launch(program, ...ids) {
    await nextTurn();
    return program(...ids.map((id) => this.#buffers.get(id)));
  }

  async disconnect() {
    await nextTurn();
    this.#buffers.clear();
  }
}

/** A payload is a buffer's number. The SDK keeps the calls in order, and an op's inputs alive until it has ended. */
export default async function boardDevice({ name = 'BOARD:0', capacity = 64 << 20 } = {}) {
  const board = await Board.connect(capacity);

  /** A new buffer, filled by `program`. Until it is handed over, freeing it is up to the device. */
  async function produce({ shape }, program, ...inputs) {
    const id = board.malloc(sizeOf(shape));
    if (id === 0) throw new StatusError('RESOURCE_EXHAUSTED', `the board's ${capacity} bytes are full.`);
    try {
      await board.launch(program, id, ...inputs);
      return id;
    } catch (error) {
      board.free(id);
      throw error;
    }
  }

  const kernel = (programFor, supports) => ({
    supports,
    run: async (op) => [await produce(op.outputs[0], programFor(op), ...op.inputs.map(({ payload }) => payload))],
  });
  const zip = (f) =>
    kernel(
      () => (out, x, y) => out.forEach((_, i) => (out[i] = f(x[i], y[i]))),
      ({ inputs: [x, y] }) => sameShape(x.shape, y.shape) || 'the board cannot broadcast',
    );

  return defineDevice({
    name,
    dtypes: ['float32'],
    copyIn: (tensor) => produce(tensor, (out) => out.set(tensor.data)),
    copyOut: (id) => board.launch((buffer) => buffer.slice(), id),
    kernels: { AddV2: zip((x, y) => x + y), Mul: zip((x, y) => x * y), MatMul: kernel(matMulProgram) },
    release: (id) => board.free(id),
    memory: () => ({ usedBytes: board.usedBytes }),
    dispose: () => board.disconnect(),
  });
}

function matMulProgram({ inputs, attrs, outputs }) {
  const [rows, columns] = outputs[0].shape;
  const depth = inputs[0].shape[attrs.transpose_a ? 0 : 1];
  const [aRow, aStep] = attrs.transpose_a ? [1, rows] : [depth, 1];
  const [bColumn, bStep] = attrs.transpose_b ? [depth, 1] : [1, columns];
  return (out, a, b) => {
    for (let i = 0; i < rows; i++) {
      for (let j = 0; j < columns; j++) {
        let sum = 0;
        for (let k = 0; k < depth; k++) sum += a[i * aRow + k * aStep] * b[j * bColumn + k * bStep];
        out[i * columns + j] = sum;
      }
    }
  };
}

if (isMain(import.meta)) {
  const { createContext } = await import('tensoryard');
  const { add, matMul } = await import('tensoryard/ops');
  const ctx = await createContext();
  const board = await ctx.register(boardDevice());
  const result = ctx.tidy(() => {
    const x = ctx.tensor([1, 2, 3, 4], { shape: [2, 2], device: board });
    return add(matMul(x, x), x);
  });
  console.log(JSON.stringify(await result.array()));
  await ctx.sync();
  console.log(`${ctx.memory({ detail: true }).devices[board.name].detail.usedBytes} bytes in use`);
  await ctx.close();
}
