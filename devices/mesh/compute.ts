// An op that computes, on a mesh: plan its layouts, bring the inputs into them, and run it on each device's parts.
import {
  formatSpec,
  invalid,
  isFloat,
  isNarrow,
  keyOfAttrs,
  sameShape,
  shortName,
  widen,
  type CustomInput,
  type CustomOp,
  type Operand,
  type OpSpec,
  type ShardingRule,
  type Tensor,
} from '../../sdk/index.js';
import { cast, zeros } from '../../sdk/ops/index.js';
import { hasPartOnHostCpu, onEachComponent, Workspace } from '../parallel/parts.js';
import { leadingAxes, type Layout } from './layout.js';
import type { Mesh } from './mesh.js';
import { planByRule, planGathered, type Plan } from './plan.js';
import { reshard } from './reshard.js';
import { labelsOf, makesNothing, ruleOf } from './rule.js';
import { assemble, own, replicaOf, type Payload, type Sharded } from './sharded.js';

type Op = CustomOp<Payload> & OpSpec;

export function compute(mesh: Mesh, op: Op): readonly (Payload | Tensor)[] {
  const { host } = mesh;
  const values = op.inputs.map((input) => (input.value ? undefined : valueOf(mesh, input)));
  const plan = planOf(mesh, op, values);
  if (typeof plan === 'string') return inPieces(mesh, op, plan);
  if (plan.rearranges && mesh.isStrict) throw conflict(mesh, op, values, plan);
  const isReady = (input: CustomInput<Payload>, i: number): boolean =>
    input.value
      ? !input.payload
      : (input.payload !== undefined || input.unplaced) && values[i]!.layout.text === plan.inputs[i]!.text;
  if (
    op.inputs.every(isReady) &&
    !hasPartOnHostCpu(op, host) &&
    plan.outputs.every((layout, i) => layout === plan.computed[i])
  )
    return runParts(
      mesh,
      op,
      plan,
      op.inputs.map(({ tensor }, i) => values[i] ?? tensor),
    );
  // Which device fetches what is the mesh's choice, so no copy policy applies.
  return host.context.copyPolicy('silent', () => {
    using space = new Workspace(host);
    const inputs = bringInputs(mesh, space, op, values, plan);
    const computed = runParts(mesh, op, plan, inputs);
    try {
      return reshard(mesh, space, computed, plan.outputs, op.name, plan.rule.reduction).map((value) =>
        own(host, value),
      );
    } finally {
      for (const part of computed.flatMap(({ parts }) => parts)) part.dispose();
    }
  });
}

/** Borrowed. */
export function valueOf(mesh: Mesh, { payload, tensor }: CustomInput<Payload>): Sharded {
  if (!payload) return replicaOf(mesh, tensor);
  const { reduced } = payload;
  return reduced && (reduced.trace === undefined || reduced.trace === mesh.host.currentTrace()) ? reduced : payload;
}

/** Keeps `result` for later ops, if it is the whole of the input's partial sum. */
export function keepSum({ host }: Mesh, { payload }: CustomInput<Payload>, from: Sharded, result: Sharded): void {
  if (from !== payload || from.layout.partial.length === 0 || result.layout.text !== from.layout.withPartial([]).text)
    return;
  for (const part of payload.reduced?.parts ?? []) part.dispose();
  payload.reduced = { ...own(host, result), trace: host.currentTrace() };
}

function planOf(mesh: Mesh, op: Op, values: readonly (Sharded | undefined)[]): Plan | 'pieces' | 'widen' {
  const layouts = values.map((value) => value?.layout.text ?? '');
  const recent = mesh.recent.get(op.outputs);
  if (recent?.layouts.every((text, i) => text === layouts[i]) && !mesh.hint) return recent.plan;
  const isScaling = values.some((value) => value?.layout.partial.length) && op.inputs.some(isPlainFactor);
  const inputs = op.inputs.map(
    ({ dtype, shape, value }, i) => `${dtype}[${shape.join()}]${value?.join() ?? layouts[i]}`,
  );
  const key = `${op.name} ${keyOfAttrs(op.attrs)} ${inputs.join()} ${isScaling} ${JSON.stringify(mesh.hint)}`;
  const plan =
    mesh.plans.get(key) ??
    mesh.plans.set(
      key,
      makePlan(
        mesh,
        op,
        values.map((value) => value?.layout),
        isScaling,
      ),
    );
  if (typeof plan !== 'string' && !mesh.hint && !values.some((value) => value?.layout.partial.length))
    mesh.recent.set(op.outputs, { layouts, plan });
  return plan;
}

/** A number by which each term of a sum can be multiplied instead of the total. Infinity times a term of zero would be NaN. */
function isPlainFactor({ unplaced, value, shape, tensor }: CustomInput<Payload>): boolean {
  return unplaced && !value && shape.length === 0 && Math.abs(Number(tensor.dataSync()[0])) <= 2 ** 16;
}

function makePlan(
  { host, grid, hint: scoped }: Mesh,
  op: Op,
  given: readonly (Layout | undefined)[],
  isScaling: boolean,
): Plan | 'pieces' | 'widen' {
  const record = host.record(op.name)!;
  const hint = op.attrs._layout === undefined ? scoped : [leadingAxes(grid, op.attrs._layout as string)];
  const spec = {
    name: op.name,
    attrs: op.attrs,
    outputs: op.outputs,
    inputs: op.inputs.map(({ dtype, shape, value }) => ({ dtype, shape, value })),
  };
  const isReplicated = given.every((layout) => !layout || layout.isReplicated);
  const rule = isReplicated && !hint ? undefined : ruleOf(record, spec);
  const layouts = rule?.shapeOnly ? given.map((layout) => layout?.withPartial([])) : given;
  const request = { grid, op: spec, layouts, hint, passing: passingAxes(rule, layouts, isScaling) };
  if (rule && !rule.axes && !isReplicated && record.decompose) return 'pieces';
  const labelled = rule?.axes && labelsOf(rule, spec);
  // No value of a linear op's inputs can make it fail, so an empty result needs none of them.
  if (rule?.linear && makesNothing(spec))
    return { ...planGathered(request), inputs: given, rearranges: false, idle: host.components.map(() => true) };
  if (!labelled) return { ...planGathered(request), rule: { axes: rule?.axes } };

  const first = layouts.findIndex(Boolean);
  const needsWhole = labelled.inputs[first]?.some(
    (label, axis) =>
      label === null && layouts[first]!.shape[axis] > 1 && grid.sizeOf(layouts[first]!.splits[axis].axes) > 1,
  );
  if (rule.piecewise && needsWhole && record.decompose) return 'pieces';
  const plan = planByRule(request, labelled);
  // Rounding each device's term to 16 bits would lose what accumulating in float32 keeps.
  const roundsTerms = plan.computed.some(
    ({ partial }, i) => partial.length > 0 && isFloat(op.outputs[i].dtype) && isNarrow(op.outputs[i].dtype),
  );
  if (roundsTerms && record.attrs.T?.allowed?.includes('float32')) return 'widen';
  // Whatever the terms of such an input are, they have its shape.
  return rule.shapeOnly ? { ...plan, inputs: given } : plan;
}

function passingAxes(
  rule: ShardingRule | undefined,
  layouts: readonly (Layout | undefined)[],
  isScaling: boolean,
): readonly number[] {
  const partials = layouts.flatMap((layout) => (layout ? [layout.partial] : []));
  if (rule?.linear === 'scaling') return isScaling ? partials.flat() : [];
  return rule?.linear
    ? (partials.at(0) ?? []).filter((axis) => partials.every((partial) => partial.includes(axis)))
    : [];
}

function conflict({ host }: Mesh, op: Op, values: readonly (Sharded | undefined)[], plan: Plan): Error {
  const listed = (layouts: readonly (Layout | undefined)[]): string =>
    layouts.flatMap((layout, i) => (layout ? `${formatSpec(op.inputs[i])} as ${layout.text}` : [])).join(' and ');
  return invalid(
    `${op.name} on ${shortName(host.name)}, which is strict, cannot take ${listed(values.map((value) => value?.layout))} without moving data. ` +
      `Use distribute to give it ${listed(plan.inputs)}, or other layouts that agree.`,
  );
}

/** The op as other ops on the mesh: its decomposition, or casts around the same op in float32. */
function inPieces({ host }: Mesh, op: Op, how: 'pieces' | 'widen'): Tensor[] {
  const { context } = host;
  const inputs = op.inputs.map(({ tensor }) => tensor);
  const convert = (x: Tensor, dtype: Tensor['dtype']): Tensor => (x.dtype === dtype ? x : cast(x, dtype));
  const run = (): Tensor[] => {
    if (how === 'pieces')
      return host.record(op.name)!.decompose!({ inputs, specs: op.inputs, attrs: op.attrs, outputs: op.outputs })!;
    const attrs = Object.fromEntries(
      Object.entries(op.attrs).map(([name, value]) => [name, name[0] === 'T' ? undefined : value]),
    );
    return context
      .execute(
        op.name,
        inputs.map((x) => convert(x, widen(x.dtype))),
        attrs,
      )
      .map((y, i) => convert(y, op.outputs[i].dtype));
  };
  let outputs!: Tensor[];
  context.tidy(() => void (outputs = context.device(host.name, run).map((output) => host.retain(output))));
  return outputs;
}

/** A host input is passed on whole, as an ordinary tensor. */
function bringInputs(
  mesh: Mesh,
  space: Workspace,
  op: Op,
  values: readonly (Sharded | undefined)[],
  plan: Plan,
): (Sharded | Tensor)[] {
  const placed = [...values.keys()].filter((i) => values[i]);
  // One tensor that is given twice, as in `mul(x, x)`, moves once.
  const firsts = placed.map((i) =>
    placed.find((other) => values[other] === values[i] && plan.inputs[other]!.text === plan.inputs[i]!.text)!,
  );
  const distinct = [...new Set(firsts)];
  const hasRule = plan.rule.axes !== undefined || !plan.rearranges;
  const cause = hasRule ? op.name : `${op.name}, which has no sharding rule`;
  const moved = reshard(
    mesh,
    space,
    distinct.map((i) => values[i]!),
    distinct.map((i) => plan.inputs[i]!),
    cause,
  );
  distinct.forEach((i, n) => keepSum(mesh, op.inputs[i], values[i]!, moved[n]));
  const results = new Map(distinct.map((i, n) => [i, moved[n]]));
  firsts.reverse();
  return op.inputs.map(({ payload, tensor }, i) => {
    if (values[i]) return results.get(firsts.pop()!)!;
    if (!payload) return tensor;
    // One device's wrapper cannot meet another's in an op.
    const whole = assemble(space, payload);
    return whole.device === whole.backingDevice ? whole : space.move(whole, 'CPU:0');
  });
}

/** Hands over the outputs. */
function runParts({ host }: Mesh, op: Op, plan: Plan, inputs: readonly (Sharded | Tensor)[]): Payload[] {
  const { context, components } = host;
  const { rule, computed, idle } = plan;
  const attrs = op.attrs._layout === undefined ? op.attrs : { ...op.attrs, _layout: undefined };
  const results = onEachComponent(op, host, (k) => {
    const operands = inputs.map((input) =>
      'parts' in input && !('dtype' in input) ? input.parts[k] : (input as Tensor),
    );
    if (!idle[k] && !rule.local) {
      if (rule.shapeInput === undefined) return host.execute(op.name, operands, attrs, components[k]);
      return host.execute(
        op.name,
        (operands as Operand[]).with(rule.shapeInput, computed[0].blocks[k].shape),
        op.attrs,
        components[k],
      );
    }
    const outputs = computed.map(({ blocks }, i) => ({ dtype: op.outputs[i].dtype, shape: blocks[k].shape }));
    const begins = {
      inputs: plan.inputs.map((layout) => layout?.blocks[k].begin ?? []),
      outputs: computed.map(({ blocks }) => blocks[k].begin),
    };
    const run = (): Tensor[] =>
      idle[k]
        ? outputs.map(({ dtype, shape }) => zeros(context, shape, dtype))
        : rule.local!({ inputs: operands, specs: op.inputs, attrs: op.attrs, outputs, begins });
    let parts!: Tensor[];
    context.tidy(() => void (parts = context.device(components[k], run).map((part) => host.retain(part))));
    return parts;
  });
  const payloads = results.map(({ parts }, i) => ({ layout: computed[i], parts }));
  const misfit = payloads.find(({ layout, parts }) =>
    parts.some(({ shape }, k) => !sameShape(shape, layout.blocks[k].shape)),
  );
  if (!misfit) return payloads;
  for (const part of payloads.flatMap(({ parts }) => parts)) part.dispose();
  throw invalid(
    `by its sharding rule, a result of ${op.name} is split as ${misfit.layout.text}, but its parts are ${misfit.parts.map(formatSpec).join(', ')}. Correct the rule.`,
  );
}
