// The stand-in notices the mistakes that it is there to find. Otherwise the device's passing would mean little.
import { join } from 'node:path';
import koffi from 'koffi';
import { beforeAll, beforeEach, describe, expect, test } from 'vitest';
import { bind, C, compile, CUBLAS, DRIVER, NVRTC, resultOf, type Functions } from './library.js';
import { ON_STAND_IN, STAND_IN, standIn, testWithNvrtc } from './support.js';

const BODIES = {
  fill: 'p.x[i] = i;',
  increment: 'p.x[i] += 1;',
  total: `__shared__ float sums[2];
    float sum = p.x[i];
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (i % 32 == 0) sums[i / 32] = sum;
    __syncthreads();
    p.x[i] = sums[0] + sums[1];`,
  unfenced: '__shared__ float all[64]; all[i] = 1; p.x[i] = all[63 - i];',
  overrun: 'p.x[i + 1] = 0;',
  sharedOverrun: '__shared__ float all[63]; all[i] = 1; p.x[i] = all[0];',
  misaligned: 'Four four = *(Four *)(p.x + 1); p.x[0] = four.v[0];',
  divergent: 'if (i < 3) __syncthreads(); else\n__syncthreads();',
};
const SOURCE = `struct Parameter { float *x; };
  struct alignas(16) Four { float v[4]; };
  ${Object.entries(BODIES)
    .map(
      ([name, body]) => `extern "C" __global__ void __launch_bounds__(64) ${name}(const Parameter p) {
        unsigned i = threadIdx.x; ${body} }`,
    )
    .join('\n')}`;

describe.runIf(ON_STAND_IN)('the stand-in', () => {
  let cu: Functions<typeof DRIVER & typeof NVRTC & typeof CUBLAS>;
  let image: Buffer;
  let [context, module, stream, x, pinned] = [0n, 0n, 0n, 0n, 0n];
  let card = 0;

  const newStream = () => resultOf((result) => cu.cuStreamCreate(result, C.CU_STREAM_NON_BLOCKING));
  function eventAfter(after: bigint): bigint {
    const event = resultOf((result) => cu.cuEventCreate(result, C.CU_EVENT_DISABLE_TIMING));
    cu.cuEventRecord(event, after);
    return event;
  }
  function finish(on = stream): number {
    let status: number;
    do status = cu.cuStreamQuery(on);
    while (status === C.CUDA_ERROR_NOT_READY);
    return status;
  }
  function launch(name: keyof typeof BODIES, { on = stream, blocks = 1, threads = 64 } = {}): number {
    const block = koffi.alloc('uint64', 2);
    koffi.encode(block, 'uint64', [koffi.address(block) + 8n, x], 2);
    const kernel = resultOf((result) => cu.cuModuleGetFunction(result, module, name));
    const status = cu.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, on, koffi.address(block), 0);
    koffi.free(block);
    return status;
  }
  function read(on = stream): number[] {
    cu.cuMemcpyDtoHAsync_v2(pinned, x, 256, on);
    expect(finish(on)).toBe(0);
    return [...koffi.decode(pinned, 'float', 64)];
  }

  beforeAll(() => {
    cu = bind(join(STAND_IN, 'libcuda.so.1'), { ...DRIVER, ...NVRTC, ...CUBLAS });
    image = compile(cu, SOURCE, ['--gpu-architecture=sm_90']);
    standIn.set('cards', 16);
    cu.cuInit(0);
  });

  // A fatal error is for good, so each test has a card of its own.
  beforeEach(() => {
    context = resultOf((result) => cu.cuDevicePrimaryCtxRetain(result, card++));
    cu.cuCtxSetCurrent(context);
    module = resultOf((result) => cu.cuModuleLoadData(result, image));
    stream = newStream();
    x = resultOf((result) => cu.cuMemAlloc_v2(result, 256));
    pinned = resultOf((result) => cu.cuMemHostAlloc(result, 256, 0));
  });

  test('runs barriers and shuffles, and has garbage in new memory and where a barrier is missing', () => {
    expect(read()).toEqual(Array(64).fill(NaN));
    launch('fill');
    launch('total');
    expect(read()).toEqual(Array(64).fill(2016));
    launch('unfenced');
    expect(read()).toContainEqual(NaN);
  });

  test.each([
    ['overrun', 700, 'at offset 256 overruns an allocation of 256, in thread 63'],
    ['sharedOverrun', 700, 'outside its array'],
    ['misaligned', 716, 'misaligned'],
    ['divergent', 719, 'only some threads reach the barrier'],
  ] as const)('fails for good at the kernel %s', (name, status, complaint) => {
    launch(name);
    expect([finish(), cu.cuMemAlloc_v2(new BigUint64Array(1), 4)]).toEqual([status, status]);
    expect(standIn.takeComplaints()).toContain(complaint);
  });

  test('notices memory that is used after it is freed', () => {
    cu.cuMemFree_v2(x);
    launch('fill');
    expect(finish()).toBe(700);
    expect(standIn.takeComplaints()).toContain('freed memory');
  });

  test('checks the bounds of products', () => {
    const blas = resultOf(cu.cublasCreate_v2);
    cu.cublasSetStream_v2(blas, stream);
    const [one, zero] = [Float32Array.of(1), Float32Array.of(0)];
    cu.cublasGemmEx(blas, 0, 0, 9, 8, 1, one, pinned, 0, 9, pinned, 0, 1, zero, x, 0, 9, C.CUBLAS_COMPUTE_32F, -1);
    expect(finish()).toBe(700);
    expect(standIn.takeComplaints()).toContain('288 bytes at offset 0 overruns');
  });

  test("refuses bad calls with the driver's statuses, and goes on", () => {
    const result = new BigUint64Array(1);
    expect([
      cu.cuMemAlloc_v2(result, 2 ** 40),
      cu.cuMemAlloc_v2(result, 0),
      launch('fill', { blocks: 0 }),
      launch('fill', { threads: 2048 }),
      cu.cuMemcpyHtoDAsync_v2(x + 4n, pinned, 256, stream),
      cu.cuModuleLoadData(result, Buffer.from(image).fill(0, 500)),
      finish(),
    ]).toEqual([2, 1, 1, 1, 1, 200, 0]);
    expect(standIn.takeComplaints().trim().split('\n')).toHaveLength(5);
  });

  test('runs streams out of step unless one waits for the other', () => {
    const other = newStream();
    const seen = (waits: boolean) =>
      Array.from({ length: 40 }, () => {
        launch('fill');
        finish();
        launch('increment');
        if (waits) cu.cuStreamWaitEvent(other, eventAfter(stream), 0);
        return read(other)[0];
      });
    expect([new Set(seen(false)), new Set(seen(true))]).toEqual([new Set([0, 1]), new Set([1])]);
  });

  test('replays the branches of a graph in any order, and refuses one that is not joined', () => {
    const [other, graph] = [newStream(), new BigUint64Array(1)];
    const capture = (joins: boolean) => {
      cu.cuStreamBeginCapture_v2(stream, C.CU_STREAM_CAPTURE_MODE_RELAXED);
      cu.cuStreamWaitEvent(other, eventAfter(stream), 0);
      launch('fill');
      launch('increment', { on: other });
      if (joins) cu.cuStreamWaitEvent(stream, eventAfter(other), 0);
      launch('increment');
      return cu.cuStreamEndCapture(stream, graph);
    };
    expect([capture(false), standIn.takeComplaints(), capture(true)]).toEqual([
      904,
      expect.stringMatching('joined'),
      0,
    ]);
    expect(read()[0]).toBe(NaN);
    const executable = resultOf((result) => cu.cuGraphInstantiateWithFlags(result, graph[0], 0));
    const seen = Array.from({ length: 40 }, () => (cu.cuGraphLaunch(executable, stream), read()[0]));
    expect(new Set(seen)).toEqual(new Set([1, 2]));
  });
});

testWithNvrtc();
