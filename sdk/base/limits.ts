// The SDK's limits, which docs/limits.md explains, and the checks that several modules share.
import { invalid, show } from './status.js';

/** Each is the greatest value that is allowed. */
export const LIMITS = Object.freeze({
  /** Axes of a tensor. */
  rank: 32,
  /** Elements of a tensor. For an empty one, the product of its other lengths. */
  elements: 2 ** 32 - 1,
  /** Elements of a string tensor, which live on the JavaScript heap. */
  stringElements: 2 ** 24,
  /** Bytes of a tensor that is made from JavaScript values. */
  literalBytes: 2 ** 32,
  /** Elements and inner arrays in the result of `array()`. */
  arrayItems: 2 ** 25,
  /** Tensors in one list input or list output of an op, and numbers in an attribute or a host input. */
  listLength: 2 ** 16,
  /** The span, stride and padding of a window, and the height and width in a resize. */
  spatialLength: 2 ** 24,
  /** Positions that a reference kernel or a decomposition lists: along one axis, or for all the taps of a window. */
  indexTable: 2 ** 28,
  /** UTF-16 code units in the name of a device, an op, an attribute, a plugin or a saved tensor. */
  nameLength: 1024,
  /** Wrappers and groups, one on top of another. */
  deviceDepth: 32,
  /** Devices at the bottom of a group, through all its nesting. One that appears twice counts twice. */
  replicas: 1024,
  /** Nodes that one trace records, before any are removed or fused. */
  graphNodes: 2 ** 18,
  /** Traced functions that are running inside one another. */
  functionDepth: 128,
  /** Members of devices, and observers, that are running inside one another. */
  hookDepth: 128,
  /** Arrays and objects inside one another, in a structure of tensors. */
  structureDepth: 64,
  /** Items of all the arrays and objects in such a structure. */
  structureItems: 2 ** 20,
  /** Ops that one tape holds. */
  tapeLength: 2 ** 19,
});

/** Throws unless a list of `length` is allowed. It comes before anything that copies or walks the list. */
export function checkListLength(what: string, length: number): void {
  if (length > LIMITS.listLength)
    throw invalid(`${what} has ${length} items, over the limit of ${LIMITS.listLength}. Work in pieces.`);
}

export function checkNameLength(what: string, name: string): void {
  if (name.length > LIMITS.nameLength)
    throw invalid(`${what} ${show(name)} is longer than ${LIMITS.nameLength} characters. Give a shorter one.`);
}

/** Bounds one walk over nested arrays and objects, which may hold themselves, or the same array many times over. */
export class StructureBudget {
  #items = 0;

  constructor(readonly where: string) {}

  /** Comes before the walk opens a container of `items` that is inside `depth` others. */
  open(depth: number, items: number): void {
    if (depth >= LIMITS.structureDepth)
      throw invalid(`${this.where}: the values are nested over ${LIMITS.structureDepth} deep. Is one inside itself?`);
    if ((this.#items += items) > LIMITS.structureItems) {
      throw invalid(
        `${this.where}: the arrays and objects hold over ${LIMITS.structureItems} items. Put such data in a tensor.`,
      );
    }
  }
}
