// Checks a function's gradients against finite differences.
import { isFloat, type ValueType } from '../base/dtype.js';
import type { Literal } from '../base/literal.js';
import { checkOptions, checkValue, option } from '../base/options.js';
import { sizeOf } from '../base/shape.js';
import { invalid } from '../base/status.js';
import type { Context } from '../contract/context.js';
import { isTensor, type Tensor } from '../contract/tensor.js';
import { zerosLike } from '../ops/index.js';

export interface GradientCheckOptions {
  /** How many times to differentiate; 1 by default. */
  readonly order?: number;
  /** How far each element is moved either way. Default: 1e-6 in float64, and 2^-8 once float32 is involved; more beyond 64. */
  readonly step?: number;
  /** The error allowed, relative to `1 + |difference|`. Default: 1e-6 in float64, and 1e-2 with float32. */
  readonly tolerance?: number;
  /** How many elements of each input to move, spread evenly; 64 by default. */
  readonly elements?: number;
}

export interface GradientFailure {
  /** 1 for the gradient, 2 for the gradient of the gradient, and so on. */
  readonly order: number;
  /** Which input, and which of its elements in row-major order. */
  readonly input: number;
  readonly element: number;
  readonly message: string;
}

export interface GradientCheck {
  /** How many derivatives agreed with their finite difference. */
  readonly passed: number;
  readonly failures: GradientFailure[];
}

type Checked = (...inputs: Tensor[]) => Tensor | readonly Tensor[];

/** Beyond this size, the default step grows with the element, or rounding would swallow it. */
const LARGE_ELEMENT = 64;

const positive = option.rule('a positive number', (value) => typeof value === 'number' && value > 0);
const RULES = {
  order: option.integer(1, 4),
  step: positive,
  tolerance: positive,
  elements: option.integer(1, 2 ** 31),
};

/** A tensor of these values with the dtype, shape and device of `model`. */
function tensorLike({ context, dtype, shape, device }: Tensor, values: Literal): Tensor {
  return context.tensor(values, { dtype: dtype as ValueType, shape, device });
}

const TENSORS = option.rule('a tensor, or an array of them', (value) => [value].flat().every(isTensor));

function floatsOf(tensors: Tensor | readonly Tensor[]): Tensor[] {
  checkValue('checkGradients', 'the result of f', tensors, TENSORS);
  return [tensors].flat().filter(({ dtype }) => isFloat(dtype));
}

/** The outputs are checked as one sum with these weights, which are uneven so that errors do not cancel. */
const weightOf = (output: number, element: number) => (((element * 7 + output * 3) % 11) - 4.5) / 4;

/** A function that gives the gradient of the weighted sum of `f` for each float input. */
function differentiated(ctx: Context, f: Checked): Checked {
  return (...inputs) => {
    const [tape, sources] = [ctx.tape(), floatsOf(inputs)];
    for (const source of sources) tape.watch(source);
    const outputs = floatsOf(tape.record(() => f(...inputs)));
    const upstream = outputs.map((y, output) => {
      const weights = Array.from({ length: sizeOf(y.shape) }, (_, element) => weightOf(output, element));
      return tensorLike(y, weights);
    });
    return tape.gradient(outputs, sources, { upstream }).map((gradient, i) => gradient ?? zerosLike(sources[i]));
  };
}

async function evaluate(ctx: Context, f: Checked, inputs: () => readonly Tensor[]): Promise<Float64Array[]> {
  return ctx.tidy(
    async () => (await Promise.all(floatsOf(f(...inputs())).map((output) => output.data()))) as Float64Array[],
  );
}

/** The slope of the weighted sum of `f` along one element of one input. */
async function centralDifference(
  ctx: Context,
  f: Checked,
  inputs: readonly Tensor[],
  input: number,
  element: number,
  stepAt: (value: number) => number,
): Promise<number> {
  const [below, above] = [(await inputs[input].data()) as Float64Array, (await inputs[input].data()) as Float64Array];
  const step = stepAt(below[element]);
  below[element] -= step;
  above[element] += step;
  const at = (data: Float64Array) => evaluate(ctx, f, () => inputs.with(input, tensorLike(inputs[input], data)));
  const [low, high] = [await at(below), await at(above)];
  let rise = 0;
  high.forEach((values, output) =>
    values.forEach((value, i) => (rise += weightOf(output, i) * (value - low[output][i]))),
  );
  // The run is measured, since rounding to the input's dtype changes the step.
  return rise / (above[element] - below[element]);
}

/**
 * Compares the gradients of `f` at `inputs` with central differences. `f` returns a tensor or an array of them.
 * Inputs and outputs that are not floats are passed over, and a missing gradient counts as zero.
 */
export async function checkGradients(
  f: Checked,
  inputs: readonly Tensor[],
  options: GradientCheckOptions = {},
): Promise<GradientCheck> {
  checkValue('checkGradients', 'f', f, option.function);
  checkValue('checkGradients', 'inputs', inputs, option.listOf(option.rule('a tensor', isTensor)));
  checkOptions('checkGradients', options, RULES);
  const ctx = inputs[0].context;
  const outputTypes = ctx.tidy(() => floatsOf(f(...inputs)).map(({ dtype }) => dtype));
  if (outputTypes.length === 0 || floatsOf(inputs).length === 0) {
    throw invalid(
      'checkGradients: there is nothing to differentiate. Give f a float input, and return a float tensor or an array of them, without awaiting.',
    );
  }
  const coarse = [...outputTypes, ...inputs.map(({ dtype }) => dtype)].includes('float32');
  const { order: orders = 1, step, tolerance = coarse ? 1e-2 : 1e-6, elements = 64 } = options;
  const stepAt = (value: number): number =>
    step ?? (coarse ? 2 ** -8 : 1e-6) * Math.max(1, Math.abs(value) / LARGE_ELEMENT);
  const positions = [...inputs.keys()].filter((input) => isFloat(inputs[input].dtype));

  const result = { passed: 0, failures: [] as GradientFailure[] };
  for (let order = 1; order <= orders; order++, f = differentiated(ctx, f)) {
    const gradients = await evaluate(ctx, differentiated(ctx, f), () => inputs);
    for (const [i, input] of positions.entries()) {
      const count = Math.min(elements, gradients[i].length);
      for (let k = 0; k < count; k++) {
        const element = Math.floor((k * gradients[i].length) / count);
        const [gradient, difference] = [
          gradients[i][element],
          await centralDifference(ctx, f, inputs, input, element, stepAt),
        ];
        if (Math.abs(gradient - difference) <= tolerance * (1 + Math.abs(difference))) {
          result.passed++;
          continue;
        }
        const message = `derivative ${order} for element ${element} of input ${input} is ${gradient}, but the finite difference is ${difference}.`;
        result.failures.push({ order, input, element, message });
      }
    }
  }
  return result;
}
