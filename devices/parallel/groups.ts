// Collectives among groups of the components, as along one axis of a mesh.
import { bytesOf, invalid, type CustomOp, type PlannedCollective, type Tensor } from '../../sdk/index.js';
import type { Parts, Workspace } from './workspace.js';

/** Gives the parts of an input. */
type PartsOf = (index: number) => Parts;

const KINDS: readonly [RegExp, PlannedCollective['kind']][] = [
  [/AllGather/, 'allGather'],
  [/ReduceScatter/, 'reduceScatter'],
  [/AllToAll/, 'allToAll'],
  [/Broadcast|Root/, 'broadcast'],
  [/AllReduce/, 'allReduce'],
];

/** Runs a collective in each of the groups that the op's attribute `groups` puts the components in. */
export function inGroups(
  space: Workspace,
  op: CustomOp<Parts>,
  partsOf: PartsOf,
  run: (group: Workspace, partsOf: PartsOf) => readonly (Parts | Tensor)[],
): Parts[] {
  const groups = op.attrs.groups as readonly number[];
  const kind = KINDS.find(([name]) => name.test(op.name))?.[1];
  if (!kind || groups.length !== space.components.length)
    throw invalid(`attribute groups has ${groups.length} items. Give a collective one for each component.`);
  const outputs: Tensor[][] = [];
  for (const group of new Set(groups)) {
    const members = [...groups.keys()].filter((k) => groups[k] === group);
    const results = run(space.among(members), (index) => ({
      parts: members.map((k) => partsOf(index).parts[k]),
    })) as Parts[];
    results.forEach(({ parts }, i) => members.forEach((k, j) => ((outputs[i] ??= [])[k] = parts[j])));
  }
  const buffers = outputs.map((parts, i) => (kind === 'allGather' ? parts : partsOf(i).parts));
  const bytes = buffers.reduce((sum, parts) => sum + Math.max(...parts.map(bytesOf)), 0);
  space.host.note({ collectives: [{ kind, axis: op.attrs.group_name as string, bytes, cause: 'local' }] });
  return outputs.map((parts) => ({ parts }));
}
