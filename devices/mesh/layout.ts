// How one tensor is spread over a mesh, and the text that stands for that: `[data,_,model(0 3 4)] partial(x)`.
import { checkValue, formatShape, invalid, option, sameShape, show, sizeOf, type Shape } from '../../sdk/index.js';
import { evenLengths } from '../parallel/parts.js';
import type { Grid } from './grid.js';

/** For each axis of a tensor: a mesh axis, a list of them, or null. Axes past the end are whole. */
export type LayoutSpec = readonly (string | readonly string[] | null | undefined)[];

/** How one axis of a tensor is divided. */
export interface Split {
  /** Of the mesh, outermost first. */
  readonly axes: readonly number[];
  /** Where each piece starts, and then the length. They are even unless an op such as a slice has left them otherwise. */
  readonly cuts: readonly number[];
}

export interface Block {
  readonly begin: readonly number[];
  readonly shape: Shape;
}

export const wholeAxis = (length: number): Split => ({ axes: [], cuts: [0, length] });
export const sameSplit = (a: Split, b: Split): boolean => sameShape(a.axes, b.axes) && sameShape(a.cuts, b.cuts);

/** `split`, with each piece divided further along `axes`, as evenly as can be. */
export function refine(grid: Grid, split: Split, axes: readonly number[]): Split {
  let { cuts } = split;
  for (const axis of axes) {
    let end = 0;
    cuts = [
      0,
      ...lengthsOf(cuts).flatMap((length) => evenLengths(length, grid.sizes[axis]).map((piece) => (end += piece))),
    ];
  }
  return { axes: [...split.axes, ...axes], cuts };
}

/** `split`, along only its first `count` mesh axes. */
export function coarsen(grid: Grid, { axes, cuts }: Split, count: number): Split {
  const step = grid.sizeOf(axes.slice(count));
  return { axes: axes.slice(0, count), cuts: cuts.filter((_, i) => i % step === 0) };
}

export const lengthsOf = (cuts: readonly number[]): number[] => cuts.slice(1).map((end, i) => end - cuts[i]);

/** The mesh axes that split the first axis, in a layout's text. */
export function leadingAxes(grid: Grid, text: string): number[] {
  const names = /^\[([\w*]*)/.exec(text)?.[1].split('*') ?? [];
  return names.map((name) => grid.names.indexOf(name)).filter((axis) => axis >= 0);
}

export class Layout {
  readonly shape: Shape;
  /** The mesh axes that split it. */
  readonly used: readonly number[];
  #text: string | undefined;
  #blocks: readonly Block[] | undefined;

  /** @param partial The mesh axes along which the parts have yet to be added up. */
  constructor(
    readonly grid: Grid,
    readonly splits: readonly Split[],
    readonly partial: readonly number[] = [],
  ) {
    this.shape = Object.freeze(splits.map(({ cuts }) => cuts.at(-1)!));
    this.used = splits.flatMap(({ axes }) => axes);
  }

  static replicated(grid: Grid, shape: Shape): Layout {
    return new Layout(grid, shape.map(wholeAxis));
  }

  /** Checks what a program has asked for. */
  static of(where: string, grid: Grid, shape: Shape, spec: LayoutSpec = [], partial: readonly string[] = []): Layout {
    checkValue(where, 'the layout', spec, LAYOUT);
    if (spec.length > shape.length)
      throw invalid(
        `${where}: the layout ${show(spec)} has more entries than shape ${formatShape(shape)} has axes. Give at most ${shape.length}.`,
      );
    const axesOf = (names: LayoutSpec[number]): number[] =>
      [names ?? []].flat().map((name) => grid.axisNamed(where, name));
    const splits = shape.map((length, axis) => refine(grid, wholeAxis(length), axesOf(spec[axis])));
    const layout = new Layout(
      grid,
      splits,
      axesOf(partial).sort((a, b) => a - b),
    );
    const twice = [...layout.used, ...layout.partial].find((axis, i, all) => all.indexOf(axis) !== i);
    if (twice === undefined) return layout;
    throw invalid(
      `${where}: the layout ${show(spec)} uses mesh axis ${grid.names[twice]} twice. Use each at most once.`,
    );
  }

  static parse(grid: Grid, shape: Shape, text: string | undefined): Layout {
    if (text === undefined) return Layout.replicated(grid, shape);
    const [, entries, partial] = /^\[(.*)\](?: partial\((.*)\))?$/.exec(text) ?? [];
    if (entries === undefined) throw invalid(`the layout is ${show(text)}. Give the layout of a tensor on this mesh.`);
    const fields = entries === '' ? [] : entries.split(',').map((entry) => entry.split(/[()]/));
    const even = Layout.of(
      'Relayout',
      grid,
      shape,
      fields.map(([axes]) => (axes === '_' ? null : axes.split('*'))),
      partial?.split(','),
    );
    const splits = even.splits.map((split, axis) => {
      const cuts = fields[axis]?.[1]?.split(' ').map(Number) ?? split.cuts;
      const fits =
        cuts.length === split.cuts.length &&
        cuts[0] === 0 &&
        cuts.at(-1) === shape[axis] &&
        lengthsOf(cuts).every((length) => length >= 0);
      if (fits) return { axes: split.axes, cuts };
      throw invalid(
        `the layout ${show(text)} does not fit shape ${formatShape(shape)}. Give that of a tensor of this shape.`,
      );
    });
    return new Layout(grid, splits, even.partial);
  }

  get isReplicated(): boolean {
    return this.used.length === 0 && this.partial.length === 0;
  }

  get text(): string {
    const { grid, partial } = this;
    const entry = (split: Split): string => {
      if (split.axes.length === 0) return '_';
      const isEven = sameSplit(split, refine(grid, wholeAxis(split.cuts.at(-1)!), split.axes));
      return grid.nameOf(split.axes) + (isEven ? '' : `(${split.cuts.join(' ')})`);
    };
    return (this.#text ??= `[${this.splits.map(entry).join()}]${partial.length > 0 ? ` partial(${partial.map((axis) => grid.names[axis]).join()})` : ''}`);
  }

  /** What each device holds. */
  get blocks(): readonly Block[] {
    return (this.#blocks ??= Array.from({ length: this.grid.count }, (_, k) => {
      const places = this.splits.map(({ axes }) => this.grid.indexOf(k, axes));
      const begin = this.splits.map(({ cuts }, axis) => cuts[places[axis]]);
      return { begin, shape: this.splits.map(({ cuts }, axis) => cuts[places[axis] + 1] - begin[axis]) };
    }));
  }

  /** Elements of the largest part. */
  get partSize(): number {
    return sizeOf(this.splits.map(({ cuts }) => Math.max(...lengthsOf(cuts))));
  }

  withSplit(axis: number, split: Split): Layout {
    return new Layout(this.grid, this.splits.with(axis, split), this.partial);
  }

  withPartial(partial: readonly number[]): Layout {
    return sameShape(partial, this.partial)
      ? this
      : new Layout(
          this.grid,
          this.splits,
          partial.toSorted((a, b) => a - b),
        );
  }
}

const isName = (name: unknown): boolean => typeof name === 'string';
export const LAYOUT = option.rule(
  "an array with a mesh axis, a list of them or null for each axis, such as ['data', null]",
  (spec) =>
    Array.isArray(spec) &&
    spec.length <= 64 &&
    spec.every(
      (entry) =>
        entry === null || entry === undefined || isName(entry) || (Array.isArray(entry) && entry.every(isName)),
    ),
);
