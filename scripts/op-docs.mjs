// Prints docs/ops.md from the op records. `npm run docs:ops` saves it, and a test checks that the page is current.
import { readdirSync, readFileSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { format, resolveConfig } from 'prettier';
import { ALL_TYPES, createContext, defineDevice, PRIMITIVE_OPS, STANDARD_OPS } from 'tensoryard';
import { hasFastKernel } from 'tensoryard/devices/cpu';
import { dtypesOf, listDtypes, signatureRow, unlessRefused } from './op-signatures.mjs';

const OP_DOCS = fileURLToPath(new URL('../docs/ops.md', import.meta.url));
const FUNCTIONS = new URL('../sdk/ops/functions/', import.meta.url);

const code = (names) => names.map((name) => `\`${name}\``).join(', ');

/** For each op, the exported functions that run it. A function with the op's own name is listed alone. */
function functionsByOp() {
  const found = new Map();
  for (const file of readdirSync(FUNCTIONS).sort()) {
    const declarations = readFileSync(new URL(file, FUNCTIONS), 'utf8').split(/^(?=export |function )/m);
    for (const declaration of declarations) {
      const name = /^export (?:const|function) (\w+)/.exec(declaration)?.[1];
      for (const [, op] of name ? declaration.matchAll(/['}]([A-Z]\w+)['`]/g) : [])
        found.set(op, new Set(found.get(op)).add(name));
    }
  }
  return (name) => {
    const op = name.replace(/^Grouped/, '');
    const names = [...(found.get(op) ?? [])];
    const own = names.filter((name) => name.toLowerCase() === op.toLowerCase());
    return own.length > 0 ? own : names;
  };
}

const upload = (ctx, inputs) =>
  inputs.map(({ data, dtype, shape }) => ctx.tensor(data, { dtype, shape, bits: data instanceof Uint16Array }));

function hasGradient(ctx, record) {
  if (!record.gradient || !dtypesOf(record).includes('float32')) return false;
  const [{ inputs, attrs }] = record.samples('float32');
  const [tensors, tape] = [upload(ctx, inputs), ctx.tape()];
  tape.watch(tensors);
  const outputs = tape.record(() => ctx.execute(record.name, tensors, attrs));
  return tape.gradient(outputs, tensors).some((gradient) => gradient !== null);
}

/** Asks where the record's samples would run, on a device that lacks only this op and on one with only the primitives. */
async function probe(record) {
  const ctx = await createContext({ fallback: false });
  let fast;
  const device = (name, supports) => {
    const kernels = { [record.name]: { supports, run: () => [] } };
    const copies = { copyIn: ({ data }) => data, copyOut: (data) => data };
    return ctx.register(defineDevice({ name, dtypes: ALL_TYPES, ...copies, kernels, supports, execute: () => [] }));
  };
  const lacking = await device('LACKING:0', (op) => {
    if (op.name === record.name) fast ||= hasFastKernel(record, op);
    return op.name !== record.name;
  });
  const primitive = await device('PRIMITIVE:0', ({ name }) => PRIMITIVE_OPS.includes(name));

  const result = { differentiable: hasGradient(ctx, record), fast: [], steps: new Set(), onPrimitives: [] };
  for (const dtype of dtypesOf(record)) {
    fast = false;
    let runs = true;
    for (const { inputs, attrs } of record.samples(dtype)) {
      const tensors = upload(ctx, inputs);
      const explain = (where) => unlessRefused(() => ctx.device(where, () => ctx.explain(record.name, tensors, attrs)));
      for (const { op, by } of explain(lacking)?.children ?? [])
        if (by !== 'sdk' && dtype === dtypesOf(record)[0]) result.steps.add(op);
      runs &&= explain(primitive) !== undefined;
    }
    if (fast) result.fast.push(dtype);
    if (runs) result.onPrimitives.push(dtype);
  }
  await ctx.close();
  return result;
}

async function rowOf(record, functionsOf) {
  const { differentiable, fast, steps, onPrimitives } = await probe(record);
  const form = record.role
    ? `none needed (${record.role})`
    : PRIMITIVE_OPS.includes(record.name)
      ? '**primitive**'
      : [...steps].sort().join(', ');
  const cells = [
    record.name,
    code(functionsOf(record.name)),
    listDtypes(dtypesOf(record)),
    differentiable ? 'yes' : '',
  ];
  return `| ${[...cells, record.role ? '' : listDtypes(fast), listDtypes(onPrimitives), form].join(' | ')} |`;
}

/** The choices of string attributes that the records refuse as UNIMPLEMENTED, with the ops that refuse each. */
function unimplementedRows() {
  const opsByChoice = new Map();
  for (const { name, attrs } of STANDARD_OPS) {
    for (const [attribute, { unimplemented = [] }] of Object.entries(attrs)) {
      for (const key of unimplemented.map((choice) => `\`${attribute}: '${choice}'\``))
        opsByChoice.set(key, [...(opsByChoice.get(key) ?? []), name]);
    }
  }
  return [...opsByChoice].map(([choice, ops]) => `| ${choice} | ${ops.join(', ')} |`);
}

async function renderOpDocs() {
  const functionsOf = functionsByOp();
  const rows = [];
  const records = STANDARD_OPS.toSorted((a, b) => (a.name < b.name ? -1 : 1));
  for (const record of records) rows.push(await rowOf(record, functionsOf));
  const page = `<!-- Generated from the op records by \`npm run docs:ops\`. -->

# Ops

There are ${STANDARD_OPS.length} ops. Those that TensorFlow has go by its names, inputs and attributes. Call one by its function in \`tensoryard/ops\`, or by name:

\`\`\`js
import { createContext } from 'tensoryard';
import { matMul, relu, sum } from 'tensoryard/ops';

const ctx = await createContext();
const a = ctx.tensor([[1, -2], [3, 4]]);
console.log(await sum(relu(matMul(a, a, { transposeB: true })), 1).array()); // [ 5, 25 ]
const [product] = ctx.execute('MatMul', [a, a], { transpose_b: true });
console.log(product.shape); // [ 2, 2 ]
await ctx.close();
\`\`\`

An operand is a tensor, a variable, or a JavaScript value, which takes the dtype that the op expects. Dtypes are never promoted; \`cast\` converts.
Each function's TypeScript declaration gives its arguments and options. Functions that need no tensor, such as \`zeros\`, \`ones\`, \`range\` and \`randomNormal\`, take the context first.

A mistake in shapes, dtypes or attributes throws at the call. A fault in the data (an index out of range, an integer divided by zero) fails the reads of the result.

## Primitives

With kernels for these ${PRIMITIVE_OPS.length} ops (\`PRIMITIVE_OPS\`), a device trains an MLP, a CNN or a transformer with \`fallback: false\`:

${code(PRIMITIVE_OPS)}

It must store float32, int32 and bool. Other ops decompose into these, so each further kernel is a speed-up.

A few decompositions are long or approximate, so a device uses them only under \`fallback: false\`, and otherwise falls back to the host:
${code(records.filter(({ prefersFallback }) => prefersFallback).map(({ name }) => name))}.
Random values take about a thousand int32 ops, which must wrap and divide exactly. Erf is within 3e-7.

## Composite ops

These are defined by their decomposition, which also gives them a reference kernel and a gradient:

${code(records.filter(({ composite }) => composite).map(({ name }) => name))}

- A physical device takes one whole only by a kernel that names it, as in \`kernels: { Einsum }\`. Its catch-all \`execute\` gets the pieces.
  In a traced function, the pieces fuse like any other ops.
- A wrapper or other custom device gets the pieces too, so one that looks for MatMul finds that of an Einsum. With \`takesComposites: true\`, as on the
  logging and parallel devices, it gets the op whole. So does any wrapper of a group, when the shapes differ between the parts.
- Bad data is reported by the piece that meets it. An index out of range in GatherNd, ScatterNd or DenseBincount fails as GatherV2 or UnsortedSegmentSum.
  The message gives the bad index's position, but its value and range may be those of the flattened tensor.
- CPU devices take Cumprod whole. Elsewhere, under a wrapper that gets the pieces, and in its gradient, it multiplies in a tree, so a run of factors may overflow where the product so far does not.
- CPU devices take Bitcast whole too. Its pieces are arithmetic, so they turn every NaN into the usual one, and on a device that flushes subnormal floats to zero they do the same.
- StatelessRandomSlice gives one block of a random tensor. Taken whole, as by CPU devices, it costs only that block; its pieces draw all the rows up to the block's last.
- The gradients of Attention, LayerNorm and RmsNorm are the ops AttentionGrad, LayerNormGrad and RmsNormGrad, so a device can take the backward pass whole too.
- Where a record states no gradient, as in Einsum, the gradient runs the decomposition again. In a traced function, what it does not need is dropped.
- A plugin may define an op of its own under one of these names. \`ctx.execute\` and loaded graphs then run the plugin's, and \`tensoryard/ops\` still runs the standard one.

## All ops

| Column | Meaning |
|---|---|
| Dtypes | Those of the op's main type attribute: f32, f64, i32, i64, u8, bool, string, and the [narrow](tensors.md#dtypes) f16, bf16 and i8. |
| Gradient | Whether gradients flow through it. They are written in ops, and [differentiate again](training.md). |
| CPU SIMD | CPU devices run every op but the composite ones natively: these dtypes with a [generated kernel](cpu-kernels.md), the rest with the reference kernel. The logging and parallel devices pass every op to the devices under them. |
| Primitives | The dtypes that run without fallback on a device that has only the primitives. |
| Decomposition | The ops that run in its place on a device with no kernel for it. The SDK itself runs views and static ops, on any device. |

| Op | Function | Dtypes | Gradient | CPU SIMD | Primitives | Decomposition |
|---|---|---|---|---|---|---|
${rows.join('\n')}

## Inputs, attributes and outputs

This is what \`ctx.execute\` takes and a kernel gets. Inputs and outputs are in order.

| Notation | Meaning |
|---|---|
| \`x: T\` | A tensor whose dtype is attribute \`T\`. |
| \`values: T[N]\`, \`output: T[]\` | A list of tensors, flattened among the others. Attribute \`N\` is its length. |
| (host) | An input that decides a shape. A kernel reads its \`value\`, and it has no payload. |
| \`T: type(f32 f64)\` | An attribute that is one of these dtypes. \`types\` has one for each tensor of a list. |
| \`keep_dims: bool = false\` | An attribute with its default. One without a default is required, unless the inputs settle it. |

<!-- prettier-ignore -->
| Op | Inputs | Attributes | Outputs |
|---|---|---|---|
${records.map(signatureRow).join('\n')}

## Not supported

These are refused as UNIMPLEMENTED, by name.

| Attribute or input | Ops |
|---|---|
${unimplementedRows().join('\n')}
| \`strides\`, \`dilations\` or \`ksize\` other than 1 on the batch or channel axis | Convolution and pooling |
| A filter with fewer input channels than the image | Conv2D and its backward ops. \`conv2d\` runs GroupedConv2D for it. |
| \`Truncate: true\`, or to or from string | Cast |

## Results

\`test/oracle\` holds results recorded from TensorFlow 2.19.1 and PyTorch 2.10, and the rule by which every device is compared with them.

- Integers wrap. Integer RealDiv, Reciprocal and Mean truncate towards zero.
- At a tie, ArgMax, ArgMin, TopKV2 and the gradients of MaxPool and MaxPool3D take the first element; the gradients of Max and Min are shared equally.
- As in TensorFlow, no gradient reaches PadV2's constant or FusedBatchNormV3's running statistics, and the gradient of SoftmaxCrossEntropyWithLogits assumes that each row of labels sums to 1.
- The gradients of Cumprod at a zero, and of an update that TensorScatterUpdate overwrites, are the true derivatives, unlike TensorFlow's.
- TensorFlow's CPU kernels differ in two more cases. Its MaxPool3D gives the whole gradient to each element of a tie. With \`SAME\` padding and a stride longer than the window, its Conv3D, MaxPool3D and AvgPool3D may skip an axis's first elements; here the first window starts at or before the first element, as in two dimensions.
- [Attention](tensors.md#attention) with \`causal\` lines up the last query with the last key, and gives zeros for a query that sees no key.
- Categorical takes the largest logit after Gumbel noise, so it holds one value for each class of each draw. Its stream is not that of TensorFlow's StatelessMultinomial.
- A float cast to an integer that cannot hold it, a row of Categorical's logits whose largest is not finite, and a NaN in ArgMax, ArgMin, TopKV2 or pooling, give results that may differ between devices.
`;
  return format(page, { ...(await resolveConfig(OP_DOCS)), filepath: OP_DOCS });
}

process.stdout.write(await renderOpDocs());
