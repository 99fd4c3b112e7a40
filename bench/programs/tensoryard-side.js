// Tensoryard's side of the work in workloads.js, on any device. protocol.js states what it is told.
import { createContext } from 'tensoryard';
import { add, conv2d, matMul, neg, softmax } from 'tensoryard/ops';
import { gptTrainer, spelledGelu } from '../gpt.js';
import { mlpTrainer } from '../model.js';
import { serve } from '../protocol.js';

function read(tensor) {
  tensor.dataSync();
  return tensor;
}

/** Each gives `step`, which makes a tensor; `held`, to be disposed of; and `waits`, if steps are not to be queued. */
const WORKS = {
  add: (ctx, [x]) => ({ step: () => add(x, x) }),
  addAndRead: (ctx, [x]) => ({ step: () => read(add(x, x)) }),
  upload: (ctx, _tensors, _options, [{ values }]) => ({ step: () => ctx.tensor(values), waits: true }),
  download: (ctx, [x]) => ({ step: () => read(neg(x)) }),
  matmul: (ctx, [a, b]) => ({ step: () => matMul(a, b) }),
  softmax: (ctx, [x]) => ({ step: () => softmax(x) }),
  conv: (ctx, [x, filter]) => ({ step: () => conv2d(x, filter, { padding: 'SAME' }) }),
  gelu(ctx, [x]) {
    const compiled = ctx.fn(spelledGelu);
    return { step: () => compiled(x), held: [compiled] };
  },
  mlp: mlpTrainer,
  gpt: gptTrainer,
};

const DEVICES = {
  cpu: () => 'CPU:0',
  cuda: async (ctx, math) =>
    ctx.register((await import('tensoryard/devices/cuda')).cudaDevice(math === 'tf32' ? { math } : {})),
  webgpu: async (ctx) => ctx.register((await import('tensoryard/devices/webgpu')).webgpuDevice()),
};

let opened;

/** Opening a card takes longer than most lines do, so a context is kept while the setting stays the same. */
async function open({ device, math, threads }) {
  const setting = `${device} ${math} ${threads}`;
  if (opened?.setting !== setting) {
    await opened?.ctx.close();
    const ctx = await createContext({ threads });
    opened = { setting, ctx, device: await DEVICES[device](ctx, math) };
  }
  return opened;
}

await serve(async (request) => {
  const { ctx, device } = await open(request);
  const placed = (run) => ctx.device(device, run);
  const { work, inputs, options } = request;
  const tensors = placed(() => inputs.map(({ values, shape }) => ctx.tensor(values, { shape })));
  const { step, held = [], waits } = placed(() => WORKS[work](ctx, tensors, options, inputs));
  async function queue(times) {
    const last = placed(() => {
      for (let i = 1; i < times; i++) step().dispose();
      return step();
    });
    await ctx.sync();
    last.dispose();
  }
  return {
    read: () => ctx.tidy(() => placed(step).data()),
    async repeat(times) {
      if (waits) for (let i = 0; i < times; i++) await queue(1);
      else await queue(times);
    },
    dispose: () => [...held, ...tensors].forEach((thing) => thing.dispose()),
  };
});
