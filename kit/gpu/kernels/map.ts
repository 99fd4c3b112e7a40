// Elementwise ops, alone or fused: one expression over inputs that are broadcast to the output.
import { bytesPerElement, invalid, isFloat, sizeOf, widen } from '../../../sdk/index.js';
import { decoded, encoded } from '../narrow.js';
import type { Kernel, KernelTable, Plan, Value } from '../plan.js';
import { checkElements } from './check.js';
import { defineFormula, identityOf, withinBuffers, type Formula } from './formula.js';
import { planRows, Rows } from './rows.js';

export function map(plan: Plan, formula: Formula, output: Value): void {
  const rows = new Rows(sizeOf(output.shape));
  if (rows.size === 0) return;
  rows.store(output, rows.apply(withinBuffers(plan, formula, plan.target.maxBuffers - 1, map), output.shape));
  planRows(plan, rows);
}

/** For ops that have no expression. `render` gets an element of each input, widened. */
function mapWith(render: (...elements: string[]) => string): Kernel {
  return (plan, { inputs, outputs: [output] }) => {
    const shader = plan.shader();
    const elements = inputs.map((input) =>
      decoded(input.dtype, `${defineFormula(shader, identityOf(input), output.shape)}(i)`),
    );
    shader.forEach(sizeOf(output.shape), shader.store(output, 'i', encoded(output.dtype, render(...elements))), 8);
  };
}

function dividing(render: (...elements: string[]) => string): Kernel {
  const refuse = () => invalid('integer division by zero. Check the divisor, or cast both sides to a float.');
  return (plan, call) => {
    if (sizeOf(call.outputs[0].shape) > 0) checkElements(plan, call.inputs.at(-1)!, () => 'x == 0', refuse);
    mapWith(render)(plan, call);
  };
}

/** A cast to a 16-bit float from what float32 cannot hold. Rounding to odd on the way keeps it from rounding twice. */
export const castOnce: Kernel = mapWith((x) => `odd_single(${x})`);

/** The cases of these ops that have no expression, which but for FloorMod are those on integers. */
export const ARITHMETIC_KERNELS: KernelTable = {
  RealDiv: dividing((x, y) => `i_div(${x}, ${y})`),
  Reciprocal: dividing((x) => `i_div(1, ${x})`),
  FloorDiv: dividing((x, y) => `i_floor_div(${x}, ${y})`),
  FloorMod(plan, call) {
    if (isFloat(call.outputs[0].dtype)) mapWith((x, y) => `f_mod(${x}, ${y})`)(plan, call);
    else dividing((x, y) => `i_mod(${x}, ${y})`)(plan, call);
  },
  Pow(plan, call) {
    const refuse = (_: number, power: number) =>
      invalid(`an integer cannot be raised to the power ${power}. Cast both sides to a float.`);
    if (sizeOf(call.outputs[0].shape) > 0) checkElements(plan, call.inputs[1], () => 'x < 0', refuse);
    mapWith((x, y) => `i_pow(${x}, ${y})`)(plan, call);
  },
};

/** As in TensorFlow, a shift is by no less than 0 and no more than the width less 1. */
function shifting(render: (x: string, by: string) => string): Kernel {
  return (plan, call) => {
    const [{ dtype }] = call.outputs;
    const [type, most] = [plan.typeOf(widen(dtype)), 8 * bytesPerElement(dtype) - 1];
    mapWith((x, y) => render(x, `u32(min(max(${y}, ${type}(0)), ${type}(${most})))`))(plan, call);
  };
}

export const BITWISE_KERNELS: KernelTable = {
  BitwiseAnd: mapWith((x, y) => `${x} & ${y}`),
  BitwiseOr: mapWith((x, y) => `${x} | ${y}`),
  BitwiseXor: mapWith((x, y) => `${x} ^ ${y}`),
  Invert: mapWith((x) => `~${x}`),
  LeftShift: shifting((x, by) => `i_shift_left(${x}, ${by})`),
  RightShift: shifting((x, by) => `${x} >> ${by}`),
};
