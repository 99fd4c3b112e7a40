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

/** @param maxGroups Workgroups in one dimension of a dispatch. More take a second. */
export function print(dispatch: Dispatch, maxGroups: number): Pass {
  const { buffers, groups, groupSize, work } = dispatch;
  const height = Math.ceil(groups / maxGroups);
  const width = Math.ceil(groups / height);
  const uniforms = Uint32Array.of(0, width, groups, ...dispatch.uniforms.map(({ value }) => Number(value)));
  const floats = new Float32Array(uniforms.buffer, 12);
  dispatch.uniforms.forEach(({ type, value }, i) => type === 'f32' && (floats[i] = Number(value)));
  const declarations = [
    `struct Uniforms { zero: u32, width: u32, groups: u32, ${dispatch.uniforms.map(({ type }, i) => `p${i}: ${type}`).join(', ')} }`,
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
  const source = `${declarations.join('\n')}
@compute @workgroup_size(${groupSize})
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) lane: u32) {
let group = place.y * P.width + place.x;
if (group >= P.groups) { return; }
${dispatch.body}
}`;
  const access = buffers.map((buffer) => (buffer.access === 'read' ? 'r' : 'w')).join('');
  return { source, slots: buffers.map(({ slot }) => slot), access, uniforms, grid: [width, height], work };
}
