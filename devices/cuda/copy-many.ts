// Copies many buffers in one launch.
import type { Kernels } from './kernels.js';
import { setAddress } from './native.js';
import { kernelOf } from './print.js';

/** As many as fit the 4 KB that every driver allows for a kernel's parameters. */
const MAX_COPIES = 168;
const WORDS_PER_COPY = 6;
const GROUP_SIZE = 256;
const UNITS_PER_THREAD = 4;
const UNIT_BYTES = 16;

/** Each workgroup finds, by bisection, the copy that it is a part of. */
export const COPY_MANY = kernelOf(
  `u64 count;
struct { const vec4<u32>* from; vec4<u32>* to; u32 units; u32 firstGroup; } copies[${MAX_COPIES}];
FN void run(const u32 group, const u32 lane) const {
  var low = 0u;
  for (var high = u32(count); high - low > 1u;) {
    let middle = (low + high) / 2u;
    if (copies[middle].firstGroup <= group) { low = middle; } else { high = middle; }
  }
  let copy = copies[low];
  let first = (group - copy.firstGroup) * ${GROUP_SIZE * UNITS_PER_THREAD}u + lane;
  vec4<u32> held[${UNITS_PER_THREAD}];
  for (var k = 0u; k < ${UNITS_PER_THREAD}u; k++) { held[k] = copy.from[min(first + k * ${GROUP_SIZE}u, copy.units - 1u)]; }
  for (var k = 0u; k < ${UNITS_PER_THREAD}u; k++) {
    if (first + k * ${GROUP_SIZE}u < copy.units) { copy.to[first + k * ${GROUP_SIZE}u] = held[k]; }
  }
}`,
  GROUP_SIZE,
);

export interface Copy {
  readonly from: number;
  readonly to: number;
  /** Rounded up to a multiple of 16, for which both buffers must have room. */
  readonly bytes: number;
}

export function copyMany(kernels: Kernels, all: readonly Copy[], stream: number): void {
  const { argument } = kernels;
  const copies = all.filter(({ bytes }) => bytes > 0);
  for (let first = 0; first < copies.length; first += MAX_COPIES) {
    const count = Math.min(MAX_COPIES, copies.length - first);
    let groups = 0;
    setAddress(argument, 0, count);
    for (let i = 0, at = 2; i < count; i++, at += WORDS_PER_COPY) {
      const { from, to, bytes } = copies[first + i];
      const units = Math.ceil(bytes / UNIT_BYTES);
      setAddress(argument, at, from);
      setAddress(argument, at + 2, to);
      argument[at + 4] = units;
      argument[at + 5] = groups;
      groups += Math.ceil(units / (GROUP_SIZE * UNITS_PER_THREAD));
    }
    kernels.launch(COPY_MANY, groups, GROUP_SIZE, stream);
  }
}
