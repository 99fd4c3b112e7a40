// The functions and methods that programs call, given arguments of every wrong kind: only a StatusError comes out.
import { join } from 'node:path';
import * as main from 'tensoryard';
import { createContext, DeviceName, sgd, show, StatusError, type Context } from 'tensoryard';
import { autocastDevice } from 'tensoryard/devices/autocast';
import { cpuDevice } from 'tensoryard/devices/cpu';
import * as logging from 'tensoryard/devices/logging';
import { meshDevice, meshOf } from 'tensoryard/devices/mesh';
import * as parallel from 'tensoryard/devices/parallel';
import { connectCluster, connectCoordination } from 'tensoryard/devices/remote';
import { workerDevice } from 'tensoryard/devices/worker';
import * as ops from 'tensoryard/ops';
import { blas, blasStatus, machineCodeStatus } from 'tensoryard/plugins/blas';
import * as checkpoint from 'tensoryard/plugins/checkpoint';
import { exportGraph, loadGraph, saveGraph } from 'tensoryard/plugins/graphdef';
import { profiler } from 'tensoryard/plugins/profiler';
import { registerTfjsBackend, tfjsDevice } from 'tensoryard/plugins/tfjs';
import * as testing from 'tensoryard/testing';
import { expect, test } from 'vitest';
import { open, seededRandom } from '../support/core.js';
import { ROOT } from '../support/processes.js';
import { SEED, SOAK } from '../support/soak.js';

const PATH = 'mem://file';

function wrongValues(ctx: Context): unknown[] {
  const loop: unknown[] = [];
  loop.push(loop);
  const primitives = [undefined, null, NaN, -1, 1n, Symbol('s'), true];
  const objects = [{}, Object.create(null), { length: -1 }, new Map(), new DataView(new ArrayBuffer(1)), () => null];
  return [...primitives, ...objects, [null], loop, new Array(2 ** 32 - 1), ...rightValues(ctx)];
}

/** These get a call past its first checks. Strings are no local paths or addresses, so nothing is written or dialled. */
function rightValues(ctx: Context): unknown[] {
  const x = ctx.tensor([1, 2]);
  return [x, [x, x], ctx, PATH, () => x];
}

function functionsOf(owner: object): string[] {
  const prototype = Object.getPrototypeOf(owner);
  const inherited = prototype && prototype !== Object.prototype ? Object.getOwnPropertyNames(prototype) : [];
  return [...Object.keys(owner), ...inherited].filter(
    (name) => !/^(constructor|close|dispose)$/.test(name) && typeof (owner as any)[name] === 'function',
  );
}

const { adamW, clipByGlobalNorm, cond, globalNorm, remat } = main;
const { adam, customGradient, defineDevice, definePlugin, grad, valueAndGrad, wrapDevice } = main;
const openMesh = (ctx: Context) => ctx.register(parallel.parallelDevice({ components: ['CPU:0', 'CPU:1'] }));
const closing = async (made: Promise<Context>) => (await made).close();

test.each<[string, (ctx: Context) => object | Promise<object>]>([
  ['tensoryard', () => ({ adam, customGradient, defineDevice, definePlugin, grad, sgd, valueAndGrad, wrapDevice })],
  [
    'control flow and training',
    () => ({
      cond,
      remat,
      adamW,
      clipByGlobalNorm,
      globalNorm,
      whileLoop: (a, b, state) => main.whileLoop(a, b, state, { timeoutMs: 20 }),
    }),
  ],
  ["a mesh's handle", (ctx) => ctx.register(meshDevice({ axes: { data: 2 }, devices: ['CPU:0', 'CPU:1'] }))],
  ['createContext', () => ({ create: (options: any) => closing(createContext(options)) })],
  ['what grad and fn return', (ctx) => ({ grad: grad((x) => ops.sum(x)), fn: ctx.fn((x) => x) })],
  ['tensoryard/ops', () => ops],
  ['devices', () => ({ autocastDevice, cpuDevice, meshDevice, meshOf, workerDevice, ...logging, ...parallel })],
  ['plugins', () => ({ blas, blasStatus, machineCodeStatus, profiler, ...checkpoint })],
  ['clusters', () => ({ connectCluster, connectCoordination })],
  ['bridges', () => ({ exportGraph, loadGraph, saveGraph, registerTfjsBackend, tfjsDevice })],
  ['a loaded graph', (ctx) => loadGraph(ctx, join(ROOT, 'test/oracle/graphs/mlp.pb'))],
  ['tensoryard/testing', () => testing],
  ['a context', (ctx) => ctx],
  ['a tensor', (ctx) => ctx.tensor([1, 2])],
  ['a variable', (ctx) => ctx.variable([1, 2])],
  ['a tape', (ctx) => ctx.tape({ persistent: true })],
  ['an optimizer', (ctx) => sgd({ v: ctx.variable([1, 2]) }, { learningRate: 0.1 })],
  ["a parallel device's handle", openMesh],
  ['a device name', () => DeviceName.parse('CPU:0')],
  ['DeviceName', () => ({ parse: DeviceName.parse, create: (fields: any) => new DeviceName(fields) })],
])('%s', async (_, make) => {
  const ctx = await open({ onWarning: () => undefined });
  const owner: any = await make(ctx);
  const [wrong, right, next] = [wrongValues(ctx), rightValues(ctx), seededRandom(SEED)];
  const pick = (values: unknown[]) => values[Math.floor(next() * values.length)];
  const strays = new Map<string, string>();
  let refusals = 0;
  for (const name of functionsOf(owner)) {
    const drawn = Array.from({ length: 20 * SOAK }, () =>
      Array.from({ length: 2 + Math.floor(next() * 4) }, () => pick(next() < 0.6 ? right : wrong)),
    );
    for (const args of [...wrong.flatMap((value) => [[value], [right[0], value]]), ...drawn]) {
      try {
        await owner[name](...args);
      } catch (error) {
        refusals++;
        if (error instanceof StatusError && !(error.cause instanceof TypeError || error.cause instanceof RangeError))
          continue;
        strays.set(name, `${args.map(show).join(', ')}: ${String(error)}`);
      }
    }
  }
  expect(Object.fromEntries(strays)).toEqual({});
  expect(refusals).toBeGreaterThan(0);
});
