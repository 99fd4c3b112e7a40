// What ONNX's own tests leave out, against ONNX Runtime: older forms of ops, its own domain, 8-bit models and recurrent layers.
import { createContext, type Context } from 'tensoryard';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { afterAll, beforeAll, describe, expect, test } from 'vitest';
import {
  float,
  floats,
  ints,
  mapValues,
  model,
  node,
  scalar,
  tensorOf,
  values,
  type ModelParts,
  type Values,
} from './models.js';
import { expectAsOrt } from './ort.js';

let ctx: Context;
beforeAll(async () => void (ctx = await createContext({ threads: 1 })));
afterAll(() => ctx.close());

type Case = [
  title: string,
  parts: Omit<ModelParts, 'outputs'> & { outputs?: ModelParts['outputs'] },
  feeds: Record<string, Values>,
  tolerance?: number,
];
const run = (...[, parts, feeds, tolerance]: Case) =>
  expectAsOrt(ctx, { outputs: { y: 'float32' }, ...parts }, feeds, tolerance);
const each = (cases: Case[]) => test.each(cases)('%s', async (...given) => void (await run(...given)));

const image = floats([2, 4, 5, 6]);
const bytes = (dtype: string, shape: number[], seed = 1) =>
  values(dtype, shape, (i) => ((i * i * 31 + i * 17 + seed * 53) % 256) - (dtype === 'int8' ? 128 : 0));

describe('older operator sets', () =>
  each([
    [
      'Slice, Squeeze and Clip by attributes',
      {
        opset: 9,
        nodes: [
          node('a = Slice(x)', { starts: [1, -2], ends: [2, 99], axes: [1, 3] }),
          node('b = Squeeze(a)', { axes: [1] }),
          node('y = Clip(b)', { min: float(-0.5) }),
        ],
      },
      { x: image },
    ],
    [
      'Pad by attributes, with a cut',
      { opset: 9, nodes: [node('y = Pad(x)', { pads: [0, 1, -1, 2, 0, 0, 1, -2], value: float(3) })] },
      { x: image },
    ],
    ['Softmax over all later axes', { opset: 11, nodes: [node('y = Softmax(x)')] }, { x: image }],
    [
      'Upsample',
      {
        opset: 9,
        weights: { s: values('float32', [4], [1, 1, 2, 1.5]) },
        nodes: [node('a = Upsample(x, s)', { mode: 'linear' }), 'y = Upsample(a, s)'],
      },
      { x: image },
    ],
    [
      'Resize of opset 10',
      { opset: 10, weights: { s: values('float32', [4], [1, 1, 0.6, 2.5]) }, nodes: ['y = Resize(x, s)'] },
      { x: image },
    ],
    [
      'Split and ReduceSum by attributes',
      {
        opset: 11,
        nodes: [
          node('a, b = Split(x)', { axis: -1, split: [2, 4] }),
          node('y = ReduceSum(b)', { axes: [0, 2], keepdims: 0 }),
        ],
      },
      { x: image },
    ],
  ]));

describe('corners', () =>
  each([
    ...['round_prefer_floor', 'floor', 'ceil'].flatMap((nearest_mode) =>
      ['asymmetric', 'half_pixel'].map((coordinate_transformation_mode): Case => [
        `nearest, ${nearest_mode}, ${coordinate_transformation_mode}`,
        {
          weights: { s: ints(1, 1, 39, 10) },
          nodes: [node('y = Resize(x, , , s)', { nearest_mode, coordinate_transformation_mode })],
        },
        { x: floats([1, 1, 13, 30]) },
      ]),
    ),
    ...['MaxPool', 'AveragePool'].flatMap((op) =>
      [{ ceil_mode: 1, pads: [1, 0, 1, 0] }, { auto_pad: 'SAME_LOWER' }, { auto_pad: 'SAME_UPPER' }].map(
        (more): Case => [
          `${op} ${JSON.stringify(more)}`,
          { nodes: [node(`y = ${op}(x)`, { kernel_shape: [2, 3], strides: [2, 2], ...more })] },
          { x: image },
        ],
      ),
    ),
    [
      'the positions of maxima in a batch',
      {
        outputs: { y: 'float32', i: 'int64' },
        nodes: [node('y, i = MaxPool(x)', { kernel_shape: [2, 2], pads: [1, 0, 0, 1] })],
      },
      { x: values('float32', [2, 2, 3, 3], (i) => i % 4) },
    ],
    [
      'ConvTranspose with output_padding',
      {
        weights: { w: floats([4, 3, 3, 3]) },
        nodes: [node('y = ConvTranspose(x, w)', { strides: [2, 2], pads: [1, 1, 1, 1], output_padding: [1, 1] })],
      },
      { x: image },
    ],
    [
      'a convolution whose weights are an input',
      { nodes: [node('y = Conv(x, w)', { group: 2, auto_pad: 'SAME_LOWER', strides: [2, 1] })] },
      { x: image, w: floats([6, 2, 2, 3]) },
    ],
    [
      'a batch of none',
      { weights: { w: floats([3, 4, 1, 1]), s: ints(0, -1) }, nodes: ['a = Conv(x, w)', 'y = Flatten(a)'] },
      { x: floats([0, 4, 2, 2]) },
    ],
    [
      'integers past 2^53',
      {
        outputs: { y: 'int64' },
        weights: { k: values('int64', [], [2n ** 60n + 1n]) },
        nodes: ['a = Add(x, k)', node('y = Mod(a, x)', { fmod: 0 })],
      },
      { x: ints(7, -3, 1000) },
    ],
    [
      'integer division and remainders',
      { outputs: { y: 'int32', z: 'int32' }, nodes: ['y = Div(a, b)', node('z = Mod(a, b)', { fmod: 1 })] },
      { a: values('int32', [4], [7, -7, 7, -7]), b: values('int32', [4], [2, 2, -2, -2]) },
    ],
    [
      'scatters onto one place',
      {
        weights: { i: values('int64', [2, 3], [0, 0, -1, 2, -3, 1]) },
        nodes: [
          node('a = ScatterElements(x, i, u)', { axis: 1, reduction: 'max' }),
          node('y = ScatterElements(a, i, u)', { axis: 1, reduction: 'mul' }),
        ],
      },
      { x: floats([2, 4]), u: floats([2, 3], 2) },
    ],
    [
      'a scatter of 100,000 updates that keeps the largest',
      { nodes: [node('y = ScatterElements(x, i, u)', { reduction: 'max' })] },
      { x: floats([300, 50]), i: values('int64', [2000, 50], (i) => (i * 7) % 293), u: floats([2000, 50], 2) },
    ],
    ...[
      [0.5, 1.3],
      [1.1, 1.1],
    ].flatMap((scales) =>
      ['align_corners', 'half_pixel'].map((mode): Case => [
        `PyTorch's resize by ${scales} with ${mode}`,
        {
          producer: 'pytorch',
          weights: { s: values('float32', [4], [1, 1, ...scales]) },
          nodes: [node('y = Resize(x, , s)', { mode: 'linear', coordinate_transformation_mode: mode })],
        },
        { x: image },
      ]),
    ),
    [
      'a slice backwards to the largest integer',
      { weights: { back: ints(-1), end: ints(2 ** 31 - 1) }, nodes: ['y = Slice(x, back, end, back, back)'] },
      { x: image },
    ],
    [
      'Einsum that broadcasts a labelled axis',
      { nodes: [node('y = Einsum(x, u)', { equation: 'b...ij, b...jk -> b...ik' })] },
      { x: image, u: floats([1, 4, 1, 3]) },
    ],
    [
      'GatherND in batches',
      { nodes: [node('y = GatherND(x, i)', { batch_dims: 1 })] },
      { x: image, i: values('int64', [2, 3, 2], (i) => (i % 5) - 2) },
    ],
    [
      'PixelShuffle between convolutions',
      {
        weights: { w: floats([8, 4, 1, 1]) },
        nodes: ['a = Conv(x, w)', node('y = DepthToSpace(a)', { blocksize: 2, mode: 'CRD' })],
      },
      { x: image },
    ],
    [
      'GroupNormalization after a convolution',
      {
        weights: { w: floats([6, 4, 1, 1]), s: floats([6], 2), b: floats([6], 3) },
        nodes: ['a = Conv(x, w)', node('y = GroupNormalization(a, s, b)', { num_groups: 3 })],
      },
      { x: image },
    ],
    [
      'a mask that hides a whole row',
      {
        weights: { m: values('float32', [12, 1], (i) => (i === 3 ? -3.4028234663852886e38 : 0)) },
        nodes: [
          node('t = Transpose(x)', { perm: [0, 1, 3, 2] }),
          's = MatMul(x, t)',
          'a = Add(s, m)',
          'p = Softmax(a)',
          'y = MatMul(p, x)',
        ],
      },
      { x: floats([1, 2, 12, 16], 1, 0.3) },
    ],
    [
      'a float16 network',
      {
        outputs: { y: 'float16' },
        weights: {
          w: floats([3, 4, 3, 3], 2, 0.3, 'float16'),
          g: floats([3, 70], 3, 1, 'float16'),
          s: floats([70], 4, 1, 'float16'),
        },
        nodes: [
          'a = Conv(x, w)',
          'b = HardSwish(a)',
          'c = GlobalAveragePool(b)',
          'd = Flatten(c)',
          'e = Gemm(d, g)',
          'y = LayerNormalization(e, s)',
        ],
      },
      { x: floats([2, 4, 5, 6], 1, 1, 'float16') },
      5e-3,
    ],
    [
      'sequences',
      {
        weights: { at: scalar(-1, 'int64') },
        nodes: [
          node('s = SplitToSequence(x)', { axis: 1, keepdims: 0 }),
          'a = SequenceAt(s, at)',
          'n = Neg(a)',
          't = SequenceInsert(s, n, at)',
          'u = SequenceErase(t)',
          node('y = ConcatFromSequence(u)', { axis: -1, new_axis: 1 }),
        ],
      },
      { x: image },
    ],
  ]));

test.each([node('y = LRN(x)', { size: 1e8 }), node('y = SplitToSequence(x)', { axis: 1 })])(
  '$op_type refuses millions of parts at once',
  async (only) => {
    using loaded = await loadOnnx(ctx, model({ inputs: { x: 'float32' }, outputs: ['y'], nodes: [only] }));
    using x = tensorOf(ctx, floats([1, 3e6, 0]));
    expect(() => loaded.run({ x })).toThrow('tensors, over the limit of 65536');
  },
);

describe('recurrent layers', () =>
  each(
    (['RNN', 'GRU', 'LSTM'] as const).flatMap((op, i) =>
      [
        { direction: 'bidirectional' },
        {
          direction: 'reverse',
          clip: float(0.4),
          ...[
            { activations: ['LeakyRelu'], activation_alpha: float([0.2]) },
            { linear_before_reset: 1 },
            { input_forget: 1 },
          ][i],
        },
      ].flatMap((attributes) =>
        // The longer ones become a loop.
        [5, 150].map((steps): Case => {
          const [d, rows] = [attributes.direction === 'reverse' ? 1 : 2, [1, 3, 4][i] * 4];
          const weights = {
            w: floats([d, rows, 3], 1, 0.5),
            r: floats([d, rows, 4], 2, 0.3),
            b: floats([d, 2 * rows], 3, 0.5),
            p: floats([d, 12], 4, 0.5),
          };
          const call = op === 'LSTM' ? 'y, h, c = LSTM(x, w, r, b, n, s, s, p)' : `y, h = ${op}(x, w, r, b, n, s)`;
          return [
            `${op} of ${steps} steps, ${JSON.stringify(attributes)}`,
            {
              weights,
              outputs: { y: 'float32', h: 'float32', ...(op === 'LSTM' && { c: 'float32' }) },
              nodes: [node(call, { hidden_size: 4, ...attributes })],
            },
            { x: floats([steps, 3, 3]), n: values('int32', [3], [steps, 2, steps - 1]), s: floats([d, 3, 4], 5) },
          ];
        }),
      ),
    ),
  ));

describe('8-bit models', () => {
  const steps = { s: scalar(0.02), z: scalar(120, 'uint8'), t: scalar(0.11), o: scalar(131, 'uint8') };
  const perColumn = {
    w: bytes('int8', [80, 64]),
    ws: values('float32', [64], (i) => 0.001 + i * 1e-5),
    wz: values('int8', [64], () => 0),
  };
  const inAndOut = (...nodes: (string | object)[]) => [
    'q = QuantizeLinear(x, s, z)',
    ...nodes,
    'y = DequantizeLinear(r, t, o)',
  ];
  // A value on the edge between two steps may take either.
  const ONE_STEP = 0.111;
  const shifted = { w: bytes('uint8', [80, 64]), ws: scalar(0.01), wz: scalar(117, 'uint8') };

  each([
    [
      'quantize and dequantize around a product',
      {
        weights: { ...steps, ...perColumn },
        nodes: inAndOut(
          'a = DequantizeLinear(q, s, z)',
          node('b = DequantizeLinear(w, ws, wz)', { axis: 1 }),
          'c = MatMul(a, b)',
          'r = QuantizeLinear(c, t, o)',
        ),
      },
      { x: floats([3, 80]) },
      ONE_STEP,
    ],
    [
      'dynamic quantization',
      {
        weights: shifted,
        outputs: { y: 'float32', exact: 'int32' },
        nodes: [
          'q, s, z = DynamicQuantizeLinear(x)',
          'm = MatMulInteger(q, w, z, wz)',
          node('c = Cast(m)', { to: 1 }),
          'k = Mul(s, ws)',
          'y = Mul(c, k)',
          'exact = MatMulInteger(q, w, z, wz)',
        ],
      },
      { x: floats([2, 3, 80]) },
    ],
    [
      'ConvInteger with long sums',
      {
        outputs: { y: 'int32' },
        weights: { w: values('uint8', [2, 64, 3, 3], (i) => 255 - (i % 3)), z: scalar(1, 'uint8') },
        nodes: [node('y = ConvInteger(x, w, z)', { pads: [1, 1, 1, 1] })],
      },
      { x: values('uint8', [1, 64, 3, 4], (i) => 255 - (i % 7)) },
    ],
    [
      'QLinearConv by channel',
      {
        weights: {
          ...steps,
          w: bytes('int8', [4, 1, 3, 3]),
          ws: values('float32', [4], [0.01, 0.02, 0.03, 0.01]),
          wz: values('int8', [4], () => 0),
          b: values('int32', [4], [900, -4000, 0, 77]),
        },
        nodes: inAndOut(node('r = QLinearConv(q, s, z, w, ws, wz, t, o, b)', { group: 4, pads: [1, 1, 1, 1] })),
      },
      { x: image },
      ONE_STEP,
    ],
    ...Object.entries({
      'QLinearAdd(q, s, z, q, t, o, t, o)': {},
      'QLinearMul(q, s, z, q, t, o, t, o)': {},
      'QLinearSigmoid(q, t, z, t, o)': {},
      'QLinearLeakyRelu(q, t, z, t, o)': { alpha: float(0.3) },
      'QLinearSoftmax(q, t, z, t, o)': { opset: 13, axis: -1 },
      'QLinearAveragePool(q, t, z, t, o)': { kernel_shape: [2, 2] },
      'QLinearGlobalAveragePool(q, t, z, t, o)': {},
      'QLinearConcat(t, o, q, s, z, q, t, o)': { axis: 1 },
    }).map(([call, attributes]): Case => [
      call,
      { weights: steps, nodes: inAndOut(node(`r = com.microsoft.${call}`, attributes)) },
      { x: image },
      ONE_STEP,
    ]),
    [
      'QGemm',
      {
        weights: { ...steps, ...perColumn, w: bytes('int8', [64, 80]), b: values('int32', [64], (i) => i * 900) },
        nodes: inAndOut(node('r = com.microsoft.QGemm(q, s, z, w, ws, wz, b, t, o)', { transB: 1 })),
      },
      { x: floats([3, 80], 1, 0.1) },
      ONE_STEP,
    ],
    [
      'QLinearWhere',
      {
        weights: steps,
        nodes: inAndOut('c = Less(x, s)', 'r = com.microsoft.QLinearWhere(c, q, s, z, q, t, o, t, o)'),
      },
      { x: image },
      ONE_STEP,
    ],
    [
      'values that are not finite',
      { weights: steps, outputs: { y: 'uint8' }, nodes: ['y = QuantizeLinear(x, s, z)'] },
      { x: values('float32', [4], [NaN, Infinity, -Infinity, 1]) },
    ],
    ...[[2], [2, 12]].map((shape): Case => [
      `DynamicQuantizeLSTM with scales of shape ${shape}`,
      {
        weights: {
          ...{ w: bytes('uint8', [2, 5, 12]), r: bytes('uint8', [2, 3, 12], 2), b: floats([2, 24]) },
          ...{ s: values('float32', shape, (i) => 0.004 + i * 1e-4), t: values('float32', shape, () => 0.007) },
          z: values('uint8', shape, () => 120),
        },
        nodes: [
          node('y = com.microsoft.DynamicQuantizeLSTM(x, w, r, b, , , , , s, z, t, z)', {
            hidden_size: 3,
            direction: 'bidirectional',
          }),
        ],
      },
      { x: floats([4, 2, 5]) },
      1e-4,
    ]),
    [
      'DynamicQuantizeMatMul',
      { weights: { ...shifted, b: floats([64]) }, nodes: ['y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, b)'] },
      { x: floats([3, 80]) },
    ],
  ]);

  test('a matrix of weights stays narrow on the device', async () => {
    const nodes = [node('b = DequantizeLinear(w, ws, wz)', { axis: 1 }), 'y = MatMul(x, b)'];
    using loaded = await loadOnnx(ctx, model({ inputs: { x: 'float32' }, outputs: ['y'], weights: perColumn, nodes }));
    await ctx.tidy(() => loaded.run({ x: tensorOf(ctx, floats([1, 80])) }).y.ready());
    expect(ctx.memory().bytes).toBeLessThan(80 * 64 * 1.2);
  });
});

describe("what ONNX Runtime's optimizer leaves", () => {
  const weights = { g: floats([6], 2), b: floats([6], 3) };
  const x = floats([2, 5, 6]);
  each([
    ...[
      'Gelu(x)',
      'BiasGelu(x, b)',
      'FastGelu(x, b)',
      'QuickGelu(x)',
      'SkipLayerNormalization(x, x, g, b, b)',
      'SkipSimplifiedLayerNormalization(x, x, g, b)',
    ].map((call): Case => [call, { weights, nodes: [`y = com.microsoft.${call}`] }, { x }]),
    ['FusedMatMul', { nodes: [node('y = com.microsoft.FusedMatMul(x, x)', { transA: 1, alpha: float(0.5) })] }, { x }],
    [
      'FusedConv',
      {
        weights: { w: floats([4, 4, 1, 1]), b: floats([4], 2) },
        nodes: [
          node('a = com.microsoft.FusedConv(x, w, b)', { activation: 'Clip', activation_params: float([-0.5, 1]) }),
          node('y = com.microsoft.FusedConv(a, w, b, x)', { activation: 'Relu' }),
        ],
      },
      { x: image },
    ],
    [
      'FusedGemm',
      {
        nodes: [
          node('y = com.microsoft.FusedGemm(x, x)', {
            transB: 1,
            activation: 'LeakyRelu',
            activation_alpha: float(0.3),
          }),
        ],
      },
      { x: floats([5, 6]) },
    ],
    ['SimplifiedLayerNormalization', { weights, nodes: ['y = SimplifiedLayerNormalization(x, g)'] }, { x }],
  ]);
});

describe('what follows a convolution', () => {
  const weights = {
    w: floats([4, 2, 3, 3]),
    ...mapValues({ b: 2, s: 3, t: 4, m: 5 }, (seed) => floats([4], seed)),
    v: values('float32', [4], [1, 2, 3, 4]),
    c: floats([4, 1, 1], 6),
    k: scalar(3),
    row: floats([4], 7),
  };
  const isConvolution = (op: string) => op.endsWith('Conv2D');
  const conv = (inputs: string) => node(`a = Conv(${inputs})`, { group: 2 });

  test.each([
    ['a batch norm', true, [conv('x, w'), 'y = BatchNormalization(a, s, t, m, v)']],
    [
      'biases and a batch norm',
      true,
      [conv('x, w, b'), 'e = Add(c, a)', node('y = BatchNormalization(e, s, t, m, v)', { epsilon: float(0.5) })],
    ],
    ['a factor and a shift', true, [conv('x, w, b'), 'e = Mul(k, a)', 'y = Add(e, c)']],
    ['a factor for each column', false, [conv('x, w'), 'y = Mul(a, row)']],
    ['a factor, where the result is also needed without it', false, [conv('x, w'), 'e = Mul(a, c)', 'y = Sub(e, a)']],
  ])('%s is folded into its weights: %s', async (title, isFolded, nodes) => {
    const ops = await run(title, { weights, nodes }, { x: image });
    expect([ops.includes('Mul'), ops.filter(isConvolution).length]).toEqual([!isFolded, 1]);
  });

  test.each([
    [
      'a group norm as PyTorch writes it',
      [0, 'Rsqrt'],
      ['g = Reshape(a, groups)', 'n = InstanceNormalization(g, pair, pair)', 'all = Shape(a)', 'e = Reshape(n, all)'],
    ],
    [
      'a layer norm over channels',
      [0, 'LayerNorm'],
      [
        ...['u = ReduceMean(a, one)', 'd = Sub(a, u)', 'p = Mul(d, d)', 'q = ReduceMean(p, one)', 'r = Add(q, k)'],
        ...['root = Sqrt(r)', 'n = Div(d, root)', 'o = Mul(c, n)', 'e = Add(o, c)'],
      ],
    ],
    [
      'a shuffle of channels',
      [1, 'Transpose'],
      [
        'g = Reshape(a, split)',
        node('n = Transpose(g)', { perm: [0, 2, 1, 3, 4] }),
        'all = Shape(a)',
        'e = Reshape(n, all)',
      ],
    ],
  ] as const)('%s stays channels-last', async (title, [moves, op], nodes) => {
    const more = { groups: ints(0, 2, -1), split: ints(2, 2, 2, 3, 4), pair: floats([2]), one: ints(1) };
    const parts = {
      weights: { ...weights, ...more },
      nodes: [conv('x, w'), ...nodes, node('y = Conv(e, w)', { group: 2 })],
    };
    const ops = await run(title, parts, { x: image });
    const between = ops.slice(ops.findIndex(isConvolution), ops.findLastIndex(isConvolution));
    expect(between).toContain(op);
    expect(between.filter((each) => each === 'Transpose')).toHaveLength(moves);
  });
});

describe('spelled-out ops', () => {
  const constants = {
    half: 0.5,
    one: 1,
    two: 2,
    three: 3,
    zero: 0,
    six: 6,
    root2: Math.SQRT2,
    tiny: 1e-5,
    k: 0.044715,
    c: Math.sqrt(2 / Math.PI),
    low: -3.4e38,
    mild: -2,
  };
  const weights = {
    ...mapValues(constants, (value) => scalar(value)),
    g: floats([16], 2),
    b: floats([16], 3),
    wide: floats([12, 16], 4),
    last: ints(-1),
    other: ints(1),
  };
  const x = floats([2, 12, 16]);
  const layerNorm = (axes: string, scale: string) => [
    `m = ReduceMean(x, ${axes})`,
    'd = Sub(x, m)',
    'p = Pow(d, two)',
    `v = ReduceMean(p, ${axes})`,
    'e = Add(v, tiny)',
    's = Sqrt(e)',
    'u = Div(d, s)',
    `w = Mul(u, ${scale})`,
    'y = Add(w, b)',
  ];
  const attention = (fill: string, axis = -1) => [
    node('t = Transpose(x)', { perm: [0, 2, 1] }),
    's = MatMul(x, t)',
    'a = Div(s, three)',
    'seen = Greater(a, half)',
    `m = Where(seen, a, ${fill})`,
    node('p = Softmax(m)', { axis }),
    'y = MatMul(p, x)',
  ];

  const ramp = (most: string) => ['a = Add(x, three)', `r = Clip(a, zero, ${most})`];

  test.each([
    [
      'GELU by erf',
      'Gelu',
      ['a = Div(x, root2)', 'e = Erf(a)', 'p = Add(one, e)', 'h = Mul(x, half)', 'y = Mul(h, p)'],
    ],
    [
      'GELU by tanh',
      'Gelu',
      [
        'p = Pow(x, three)',
        'q = Mul(k, p)',
        'r = Add(x, q)',
        's = Mul(c, r)',
        't = Tanh(s)',
        'u = Add(one, t)',
        'v = Mul(half, x)',
        'y = Mul(v, u)',
      ],
    ],
    ['hard swish by a clip', 'HardSwish', [...ramp('six'), 'm = Mul(x, r)', 'y = Div(m, six)']],
    [
      'hard swish by a hard sigmoid',
      'HardSwish',
      [node('s = HardSigmoid(x)', { alpha: float(1 / 6) }), 'y = Mul(s, x)'],
    ],
    ['layer norm', 'LayerNorm', layerNorm('last', 'g')],
    ['layer norm with a scale that is no row', 'LayerNorm', layerNorm('last', 'wide')],
    ['attention that replaces hidden scores', 'Attention', attention('low')],
  ])('%s is recognised', async (title, op, nodes) => {
    expect(await run(title, { weights, nodes }, { x })).toContain(op);
  });

  test.each([6, 5])(
    "hard swish is recognised by a clip's attributes only if they are 0 and 6: here %d",
    async (max) => {
      const nodes = [
        'a = Add(x, three)',
        node('r = Clip(a)', { min: float(0), max: float(max) }),
        'm = Mul(x, r)',
        'y = Div(m, six)',
      ];
      const ran = await run('', { opset: 10, weights, nodes }, { x: floats([3, 16], 1, 8) });
      expect(ran.includes('HardSwish')).toBe(max === 6);
    },
  );

  test('a float16 layer norm that is widened inside is recognised', async () => {
    const nodes = [
      ...[
        'm = ReduceMean(x, last)',
        'n = Sub(x, m)',
        node('d = Cast(n)', { to: 1 }),
        ...layerNorm('last', 'g').slice(2, 7),
      ],
      ...[node('h = Cast(u)', { to: 10 }), 'y = Mul(h, g)'],
    ];
    const parts = { weights: { ...weights, g: floats([16], 2, 1, 'float16') }, outputs: { y: 'float16' }, nodes };
    expect(await run('', parts, { x: floats([3, 16], 1, 1, 'float16') }, 2e-3)).toContain('LayerNorm');
  });

  test.each([
    [
      'GELU with another constant',
      'Gelu',
      ['a = Div(x, two)', 'e = Erf(a)', 'p = Add(one, e)', 'h = Mul(x, half)', 'y = Mul(h, p)'],
    ],
    ['hard swish with another bound', 'HardSwish', [...ramp('two'), 'm = Mul(x, r)', 'y = Div(m, six)']],
    ['hard swish with another slope', 'HardSwish', ['s = HardSigmoid(x)', 'y = Mul(s, x)']],
    ['a norm along another axis', 'LayerNorm', layerNorm('other', 'g')],
    ['attention whose hidden scores still count', 'Attention', attention('mild')],
    ['attention with a softmax down the columns', 'Attention', attention('low', 1)],
    [
      'SiLU with a rounding inside',
      'Silu',
      ['s = Sigmoid(x)', node('i = Cast(s)', { to: 9 }), node('f = Cast(i)', { to: 1 }), 'y = Mul(x, f)'],
    ],
  ])('%s is not', async (title, op, nodes) => {
    expect(await run(title, { weights, nodes }, { x })).not.toContain(op);
  });
});
