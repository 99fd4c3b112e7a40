// The devices of a mesh, in rows and columns along named axes. An axis is known by its position among the names.
import { invalid, show, stridesOf } from '../../sdk/index.js';

export class Grid {
  readonly names: readonly string[];
  readonly sizes: readonly number[];
  readonly count: number;
  readonly #strides: readonly number[];

  constructor(axes: Readonly<Record<string, number>>) {
    this.names = Object.keys(axes);
    this.sizes = Object.values(axes);
    this.count = this.sizeOf([...this.sizes.keys()]);
    this.#strides = stridesOf(this.sizes);
  }

  axisNamed(where: string, name: unknown): number {
    const axis = this.names.indexOf(name as string);
    if (axis >= 0) return axis;
    throw invalid(`${where}: the mesh has no axis ${show(name)}. Its axes are ${this.names.join(', ')}.`);
  }

  nameOf(axes: readonly number[]): string {
    return axes.map((axis) => this.names[axis]).join('*');
  }

  sizeOf(axes: readonly number[]): number {
    return axes.reduce((size, axis) => size * this.sizes[axis], 1);
  }

  /** The place of device `k` along `axes`, taken together in row-major order. */
  indexOf(k: number, axes: readonly number[]): number {
    return axes.reduce(
      (index, axis) => index * this.sizes[axis] + (Math.floor(k / this.#strides[axis]) % this.sizes[axis]),
      0,
    );
  }

  /** The axes that are not among `axes`. */
  others(axes: readonly number[]): number[] {
    return [...this.sizes.keys()].filter((axis) => !axes.includes(axis));
  }

  /** The sets of devices that differ only along `axes`, each in order of `indexOf`. */
  groupsAlong(axes: readonly number[]): number[][] {
    const [groups, others] = [[] as number[][], this.others(axes)];
    for (let k = 0; k < this.count; k++) (groups[this.indexOf(k, others)] ??= [])[this.indexOf(k, axes)] = k;
    return groups;
  }
}
