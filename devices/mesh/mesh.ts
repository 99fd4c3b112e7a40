// The state of one registered mesh: its grid, and what it has worked out before.
import { LruCache } from '../../kit/index.js';
import type { DeviceHost, OpSpec, Shape } from '../../sdk/index.js';
import type { Grid } from './grid.js';
import { Layout } from './layout.js';
import type { Plan } from './plan.js';
import { route, type Step } from './route.js';

const CACHED = 4096;

export class Mesh {
  /** What one device has sent in collectives. */
  sentBytes = 0;
  /** While `distribute` runs a function: the mesh axes for each axis of the tensors that it creates. */
  hint: readonly (readonly number[])[] | undefined;
  readonly plans = new LruCache<string, Plan | 'pieces' | 'widen'>(CACHED);
  /** The last plan for each list of outputs, which stands for one op with its attributes, dtypes and shapes. */
  readonly recent = new WeakMap<OpSpec['outputs'], { readonly layouts: readonly string[]; readonly plan: Plan }>();
  readonly #layouts = new LruCache<string, Layout>(CACHED);
  readonly #routes = new LruCache<string, readonly Step[]>(CACHED);

  constructor(
    readonly host: DeviceHost,
    readonly grid: Grid,
    readonly isStrict: boolean,
  ) {}

  parse(shape: Shape, text: string | undefined): Layout {
    const key = `${shape.join()} ${text}`;
    return this.#layouts.get(key) ?? this.#layouts.set(key, Layout.parse(this.grid, shape, text));
  }

  route(from: Layout, to: Layout): readonly Step[] {
    if (from.text === to.text) return [];
    const key = `${from.shape.join()} ${from.text} ${to.text}`;
    return this.#routes.get(key) ?? this.#routes.set(key, route(from, to));
  }
}
