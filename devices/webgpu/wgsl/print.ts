// Prints a planned dispatch as a WGSL shader.
import type { Dispatch } from '../../../kit/index.js';

/** A dispatch as WebGPU takes it. */
export interface Pass {
  /** Without the library's functions. */
  readonly source: string;
  readonly slots: readonly number[];
  /** `r` or `w` for each slot. */
  readonly access: string;
  readonly uniforms: Uint32Array;
  readonly grid: readonly [number, number];
  readonly work: number;
}

/**
 * @param maxGroups Workgroups in one dimension of a dispatch. More use a second dimension.
 * @param maxWork More is split into several passes, which can be submitted separately.
 */
export function print(dispatch: Dispatch, maxGroups: number, maxWork: number): Pass[] {
  const { buffers, groups, work } = dispatch;
  const shared = {
    source: sourceOf(dispatch),
    slots: buffers.map(({ slot }) => slot),
    access: buffers.map(({ access }) => (access === 'read' ? 'r' : 'w')).join(''),
  };
  const groupsEach = Math.ceil(groups / Math.max(1, Math.ceil(work / maxWork)));
  return Array.from({ length: Math.ceil(groups / groupsEach) }, (_, part) => {
    const first = part * groupsEach;
    const count = Math.min(groupsEach, groups - first);
    const height = Math.ceil(count / maxGroups);
    const width = Math.ceil(count / height);
    const head = [0, width, first, first + count];
    const uniforms = Uint32Array.of(...head, ...dispatch.uniforms.map(({ value }) => Number(value)));
    const floats = new Float32Array(uniforms.buffer, 4 * head.length);
    dispatch.uniforms.forEach(({ type, value }, i) => type === 'f32' && (floats[i] = Number(value)));
    return { ...shared, uniforms, grid: [width, height], work: (work * count) / groups };
  });
}

function sourceOf(dispatch: Dispatch): string {
  const { buffers, groupSize } = dispatch;
  const declarations = [
    ...(dispatch.body.includes('subgroupShuffleXor(') ? ['enable subgroups;'] : []),
    `struct Uniforms { zero: u32, width: u32, first: u32, end: u32, ${dispatch.uniforms.map(({ type }, i) => `p${i}: ${type}`).join(', ')} }`,
    '@group(0) @binding(0) var<uniform> P: Uniforms;',
    ...buffers.map(({ type, access }, i) => {
      const [mode, element] = [
        access === 'read' ? 'read' : 'read_write',
        access === 'atomic' ? `atomic<${type}>` : type,
      ];
      return `@group(0) @binding(${i + 1}) var<storage, ${mode}> b${i}: array<${element}>;`;
    }),
    ...dispatch.shared.map(({ type, length }, i) => `var<workgroup> w${i}: array<${type}, ${length}>;`),
    ...dispatch.functions.map((text, i) => `fn f${i}${text}`),
  ];
  return `${declarations.join('\n')}
@compute @workgroup_size(${groupSize})
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) lane: u32) {
let group = P.first + place.y * P.width + place.x;
if (group >= P.end) { return; }
${dispatch.body}
}`;
}
