// What a parallel device does with each op.
import { inspect } from 'node:util';
import {
  invalid,
  normalizeAxis,
  shortName,
  StatusError,
  type CustomInput,
  type CustomOp,
  type DeviceHost,
  type Tensor,
} from '../../sdk/index.js';
import { gather, replicaIds, replicate, shard } from './boundary.js';
import { allReduce } from './collectives.js';
import { Mesh, type Parts } from './mesh.js';
import type { Reduction } from './records.js';

type Output = Parts | Tensor;
/** The parts of input `index`. */
type PartsOf = (index: number) => Parts;

const GROUP_OPS = new Map<string, (mesh: Mesh, op: CustomOp<Parts>, partsOf: PartsOf) => readonly Output[]>([
  ['Replicate', (mesh, { inputs: [input] }) => [input.payload ?? replicate(mesh, input.tensor)]],
  ['Shard', (mesh, { inputs, attrs }) => [shard(mesh, inputs[0].tensor, attrs.axis as number)]],
  [
    'ShardLike',
    (mesh, { inputs, attrs }, partsOf) => {
      const axis = normalizeAxis(attrs.axis as number, inputs[1].shape.length);
      return [
        shard(
          mesh,
          inputs[0].tensor,
          axis,
          mesh.flatten(partsOf(1)).map(({ shape }) => shape[axis]),
        ),
      ];
    },
  ],
  ['GatherParts', (mesh, { attrs }, partsOf) => [gather(mesh, partsOf(0), attrs.axis as number)]],
  ['ReplicaIds', (mesh) => [replicaIds(mesh)]],
  [
    'AllReduce',
    (mesh, { inputs, attrs }, partsOf) =>
      allReduce(
        mesh,
        inputs.map((_, i) => partsOf(i)),
        attrs.reduction as Reduction,
      ),
  ],
]);

export function execute(op: CustomOp<Parts>, host: DeviceHost, implicitReplicate: boolean): readonly Output[] {
  const group = GROUP_OPS.get(op.name);
  if (!group && op.inputs.every(isAtHand))
    return fanOut(
      op,
      op.inputs.map(({ payload }) => payload),
      host,
    );

  using mesh = new Mesh(host);
  const partsOf: PartsOf = (index) => {
    const { payload, unplaced, tensor } = op.inputs[index];
    if (payload) return payload;
    if (!unplaced && (!implicitReplicate || tensor.dtype === 'resource')) throw foreignInput(op, index, host);
    return replicate(mesh, tensor);
  };
  const handOver = (output: Output): Output => ('dtype' in output ? host.retain(output) : mesh.handOver(output));
  if (group) return group(mesh, op, partsOf).map(handOver);
  if (op.name === 'ReadVariableOp' && implicitReplicate) {
    const { tensor } = op.inputs[0];
    return [handOver(replicate(mesh, mesh.run(op.name, [tensor], op.attrs, tensor.device)[0]))];
  }
  return fanOut(
    op,
    op.inputs.map((input, i) => (isAtHand(input) ? input.payload : partsOf(i))),
    host,
  );
}

function isAtHand({ payload, unplaced }: CustomInput<Parts>): boolean {
  return payload !== undefined || unplaced;
}

/**
 * Runs the op once on each component. Each call returns at once, so those with threads work at the same time.
 * @param inputs Undefined for an input that every component takes as it is.
 */
function fanOut(op: CustomOp<Parts>, inputs: readonly (Parts | undefined)[], host: DeviceHost): Parts[] {
  const { components } = host;
  const results: Tensor[][] = [];
  try {
    for (let k = 0; k < components.length; k++) {
      const operands = inputs.map((input, i) => (input ? input.parts[k] : op.inputs[i].tensor));
      results.push(host.execute(op.name, operands, op.attrs, components[k]));
    }
  } catch (error) {
    for (const outputs of results) for (const output of outputs) output.dispose();
    const { code, message, device = components[results.length], hook } = error as StatusError;
    const where = `component ${results.length} of ${shortName(host.name)}, ${shortName(components[results.length])}`;
    throw new StatusError(code, `${message} (On ${where}.)`, { op: op.name, device, hook, cause: error });
  }
  return results[0].map((_, i) => ({ parts: results.map((outputs) => outputs[i]) }));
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
