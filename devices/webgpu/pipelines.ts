// Compiled shaders and bind groups, each kept for as long as it is among the most recently used.
import { LruCache } from '../../kit/index.js';
import { catchErrors } from './dawn.js';
import { withLibrary } from './wgsl/library.js';
import type { Pass } from './wgsl/print.js';

/** What one dispatch can see of the uniforms. A map of 31 axes over 24 inputs needs no more. */
export const UNIFORM_WINDOW = 8192;
const MAX_PIPELINES = 512;
const MAX_BIND_GROUPS = 4096;
const MAX_RECENT_GROUPS = 4;
const COMPUTE_STAGE = 4;

/** A buffer, or part of one, with a unique name. */
export interface Binding extends GPUBufferBinding {
  readonly id: number;
}

/** A pass with its pipeline, and its recent bind groups. That saves looking either up by a string key. */
export interface Prepared {
  readonly pipeline: GPUComputePipeline;
  readonly recent: LruCache<GPUBindGroup, { readonly ids: readonly number[]; readonly group: GPUBindGroup }>;
}

export class Pipelines {
  readonly pipelines = new LruCache<string, GPUComputePipeline>(MAX_PIPELINES);
  readonly #bindGroups = new LruCache<string, GPUBindGroup>(MAX_BIND_GROUPS);
  /** An entry lives as long as its pass's job. */
  prepared = new WeakMap<Pass, Prepared>();
  compiled = 0;
  bound = 0;
  readonly #device: GPUDevice;
  readonly #layouts = new Map<string, GPUBindGroupLayout>();

  constructor(device: GPUDevice) {
    this.#device = device;
  }

  async prepare(pass: Pass): Promise<Prepared> {
    const pipeline = this.pipelines.get(pass.source) ?? (await this.#compile(pass));
    const prepared: Prepared = { pipeline, recent: new LruCache(MAX_RECENT_GROUPS) };
    this.prepared.set(pass, prepared);
    return prepared;
  }

  forgetBindGroups(): void {
    this.#bindGroups.clear();
    this.prepared = new WeakMap();
  }

  async #compile({ source, access }: Pass): Promise<GPUComputePipeline> {
    const device = this.#device;
    const caught = catchErrors(device);
    const pipeline = device.createComputePipeline({
      layout: device.createPipelineLayout({ bindGroupLayouts: [this.#layoutFor(access)] }),
      compute: { module: device.createShaderModule({ code: withLibrary(source) }) },
    });
    const error = await caught();
    if (error) throw error;
    this.compiled++;
    return this.pipelines.set(source, pipeline);
  }

  /** The uniforms are bound at an offset that comes with each dispatch, so a group serves whenever the buffers recur. */
  bind({ recent }: Prepared, access: string, uniforms: GPUBuffer, bindings: readonly Binding[]): GPUBindGroup {
    const known = recent.find(({ ids }) => ids.every((id, i) => id === bindings[i].id));
    if (known) return known.group;
    const group = this.#groupFor(access, uniforms, bindings);
    recent.set(group, { ids: bindings.map(({ id }) => id), group });
    return group;
  }

  #groupFor(access: string, uniforms: GPUBuffer, bindings: readonly Binding[]): GPUBindGroup {
    let key = access;
    for (const { id } of bindings) key += ` ${id}`;
    const known = this.#bindGroups.get(key);
    if (known) return known;
    this.bound++;
    const resources = [{ buffer: uniforms, size: UNIFORM_WINDOW }, ...bindings];
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    return this.#bindGroups.set(key, this.#device.createBindGroup({ layout: this.#layoutFor(access), entries }));
  }

  #layoutFor(access: string): GPUBindGroupLayout {
    let layout = this.#layouts.get(access);
    if (layout) return layout;
    const buffers: GPUBufferBindingLayout[] = [
      { type: 'uniform', hasDynamicOffset: true },
      ...[...access].map((mode) => ({ type: mode === 'w' ? 'storage' : 'read-only-storage' }) as const),
    ];
    const entries = buffers.map((buffer, binding) => ({ binding, buffer, visibility: COMPUTE_STAGE }));
    this.#layouts.set(access, (layout = this.#device.createBindGroupLayout({ entries })));
    return layout;
  }
}
