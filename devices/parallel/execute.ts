// What a parallel device does with each op.
import { inspect } from 'node:util';
import {
  invalid,
  shortName,
  StatusError,
  type CustomInput,
  type CustomOp,
  type DeviceHost,
  type Reduction,
  type Tensor,
} from '../../sdk/index.js';
import { gather, lengthsAlong, replicaIds, replicate, shard } from './boundary.js';
import { allGather, allReduce, allToAll, allToAllBack, broadcast, reduceScatter, reduceToRoot } from './collectives.js';
import { rootCause } from './failure.js';
import { inGroups } from './groups.js';
import { Workspace, type Parts } from './workspace.js';
import { noteAssignment, noteShards } from './sharded-variables.js';

type Output = Parts | Tensor;

/** An op across the components. Each reads only the attributes that its record gives it. */
interface GroupCall extends Readonly<Record<'axis' | 'root' | 'split_axis' | 'concat_axis', number>> {
  readonly reduction: Reduction;
  readonly inputs: readonly CustomInput<Parts>[];
  /** The parts of input `index`. */
  readonly parts: (index: number) => Parts;
}

const GROUP_OPS = new Map<string, (space: Workspace, call: GroupCall) => Output | Output[]>([
  ['Replicate', (space, { inputs: [input] }) => input.payload ?? replicate(space, input.tensor)],
  ['Shard', (space, { inputs, axis }) => shard(space, inputs[0].tensor, axis)],
  ['ShardLike', (space, { inputs, parts, axis }) => shard(space, inputs[0].tensor, axis, parts(1))],
  ['GatherParts', (space, { parts, axis }) => gather(space, parts(0), axis)],
  ['ReplicaIds', replicaIds],
  ['AllReduce', (space, { inputs, parts, reduction }) => allReduce(space, [...inputs.keys()].map(parts), reduction)],
  ['AllGather', (space, { parts, axis }) => allGather(space, parts(0), axis)],
  ['ReduceScatter', (space, { parts, reduction, axis }) => reduceScatter(space, parts(0), reduction, axis)],
  [
    'ReduceScatterLike',
    (space, { parts, axis }) =>
      reduceScatter(space, parts(0), 'sum', axis, lengthsAlong(space.flatten(parts(1)), axis)),
  ],
  ['BroadcastPart', (space, { parts, root }) => broadcast(space, parts(0), root)],
  ['ReduceToRoot', (space, { parts, root }) => reduceToRoot(space, parts(0), parts(1), root)],
  ['AllToAll', (space, { parts, split_axis, concat_axis }) => allToAll(space, parts(0), split_axis, concat_axis)],
  [
    'AllToAllBack',
    (space, { parts, split_axis, concat_axis }) => allToAllBack(space, parts(0), parts(1), split_axis, concat_axis),
  ],
]);

export function execute(op: CustomOp<Parts>, host: DeviceHost, implicitReplicate: boolean): readonly Output[] {
  const group = GROUP_OPS.get(op.name);
  if (op.name === 'AssignVariableOp') noteAssignment(op);
  if (!group && op.inputs.every(needsNoReplication)) return fanOut(op, op.inputs, host);

  using space = new Workspace(host);
  const parts = (index: number): Parts => {
    const { payload, unplaced, tensor } = op.inputs[index];
    if (payload) return payload;
    if (!unplaced && (!implicitReplicate || tensor.dtype === 'resource')) throw foreignInput(op, index, host);
    return replicate(space, tensor);
  };
  const handOver = (output: Output): Output => ('dtype' in output ? host.retain(output) : space.handOver(output));
  if (group) {
    const run = (members: Workspace, partsOf: GroupCall['parts']): Output[] =>
      [group(members, { ...op.attrs, inputs: op.inputs, parts: partsOf } as GroupCall)].flat();
    const outputs = (
      (op.attrs.groups as number[] | undefined)?.length ? inGroups(space, op, parts, run) : run(space, parts)
    ).map(handOver);
    if (op.name === 'Shard' || op.name === 'ReduceScatter') noteShards(outputs[0] as Parts);
    return outputs;
  }
  if (op.name === 'ReadVariableOp' && implicitReplicate) {
    const { tensor } = op.inputs[0];
    return [handOver(replicate(space, space.run(op.name, [tensor], op.attrs, tensor.device)[0]))];
  }
  const inputs = op.inputs.map((input, i) => (needsNoReplication(input) ? input : { ...input, payload: parts(i) }));
  return fanOut(op, inputs, host);
}

/** A part stays on CPU:0 if its component does not store its dtype. The program did not choose that, so no copy policy applies. */
export function hasPartOnHostCpu({ inputs }: CustomOp<Parts>, { components }: DeviceHost): boolean {
  for (const { payload } of inputs) {
    for (let k = 0; payload && k < components.length; k++) if (payload.parts[k].device !== components[k]) return true;
  }
  return false;
}

/** It is the device's own tensor, or an unplaced literal that any component takes. */
function needsNoReplication({ payload, unplaced }: CustomInput<Parts>): boolean {
  return payload !== undefined || unplaced;
}

/** An input without a payload is passed to every component unchanged. */
function fanOut(op: CustomOp<Parts>, inputs: readonly CustomInput<Parts>[], host: DeviceHost): Parts[] {
  return onEachComponent(op, host, (k) =>
    host.execute(
      op.name,
      inputs.map(({ payload, tensor }) => (payload ? payload.parts[k] : tensor)),
      op.attrs,
      host.components[k],
    ),
  );
}

/**
 * Calls `run` for each component, even after one has refused the op. Each call returns at once, so components with
 * threads work at the same time. Its outputs are handed over.
 */
export function onEachComponent(op: CustomOp<Parts>, host: DeviceHost, run: (component: number) => Tensor[]): Parts[] {
  const results: Tensor[][] = [];
  let failures: StatusError[] | undefined;
  for (let k = 0; k < host.components.length; k++) {
    try {
      const outputs = run(k);
      results.push(outputs);
      if (outputs.length !== results[0].length) throw unequalOutputs(op, outputs, results[0]);
    } catch (error) {
      (failures ??= []).push(onComponent(error as StatusError, op, k, host));
    }
  }
  if (!failures) return results[0].map((_, i) => ({ parts: results.map((outputs) => outputs[i]) }));
  for (const output of results.flat()) output.dispose();
  throw rootCause(failures);
}

function onComponent(cause: StatusError, op: CustomOp<Parts>, k: number, host: DeviceHost): StatusError {
  const { code, message, device = host.components[k], hook } = cause;
  const where = `component ${k} of ${shortName(host.name)}, ${shortName(host.components[k])}`;
  return new StatusError(code, `${message} (On ${where}.)`, { op: op.name, device, hook, cause });
}

function unequalOutputs(op: CustomOp<Parts>, outputs: readonly Tensor[], first: readonly Tensor[]): StatusError {
  return invalid(
    `${op.name} gave ${outputs.length} outputs here, but ${first.length} on an earlier component. Every component must give as many.`,
  );
}

function foreignInput(op: CustomOp<Parts>, index: number, host: DeviceHost): StatusError {
  const { tensor } = op.inputs[index];
  const text = inspect(tensor).replace(/\s+/g, ' ');
  const preview = text.length > 100 ? `${text.slice(0, 97)}...` : text;
  const device = shortName(host.name);
  return invalid(
    tensor.dtype === 'resource'
      ? `${op.name} on ${device}: input ${index} is a variable on ${shortName(tensor.device)}: ${preview}. ` +
          `Make the variable from a replicated value, or use it outside the scope; implicitReplicate: true allows reading it.`
      : `${op.name} on ${device}: input ${index} is not one of its tensors: ${preview}. ` +
          `Bring it in with replicate, shard or pack, or set implicitReplicate: true.`,
  );
}
