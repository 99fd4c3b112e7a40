// Ops whose results have a shape that depends on data. They read that data, so a model with one runs op by op.
import { formatShape, invalid, sameShape, sizeOf, stridesOf, StatusError } from '../../../../sdk/index.js';
import { suppressOverlaps } from '../../../importer/index.js';
import { type Call, type Result, type Rules } from '../call.js';
import { arrange, count, knownInts, reshapeTo } from '../value.js';
import { takeAlong } from './shared.js';

/** The positions of an input's true elements, among all of them. */
function truePositions(node: Call, input: number): number[] {
  const flags = node.numbers(input);
  return [...flags.keys()].filter((i) => flags[i] !== 0);
}

/** Greedily keeps the best boxes of each image and class that do not overlap one that is kept. */
function nonMaxSuppression(node: Call): Result {
  const [[images, classes, boxes], shape] = [node.value(1).shape, node.value(0).shape];
  if (!sameShape(shape, [images, boxes, 4]))
    throw invalid(`the boxes ${formatShape(shape)} do not suit the scores ${formatShape(node.value(1).shape)}.`);
  const [given, scores] = [node.numbers(0), node.numbers(1)];
  const options = {
    most: node.number(2, 0),
    threshold: node.number(3, 0),
    lowest: node.number(4, -Infinity),
    sigma: 0,
  };
  const cornerAt = (i: number): number => (i % 4 < 2 ? given[i] - given[i + 2] / 2 : given[i - 2] + given[i] / 2);
  const corners = node.flag('center_point_box') ? given.map((_, i) => Math.fround(cornerAt(i))) : given;
  const selected = count(boxes > 0 ? images * classes : 0).flatMap((row) => {
    const image = Math.floor(row / classes);
    const chosen = suppressOverlaps(
      corners.slice(4 * boxes * image, 4 * boxes * (image + 1)),
      scores.slice(boxes * row, boxes * (row + 1)),
      options,
    );
    return chosen.flatMap(({ index }) => [image, row % classes, index]);
  });
  return knownInts(selected, [selected.length / 3, 3]);
}

function unique(node: Call): Result[] {
  const hasAxis = node.node.attributes.has('axis');
  const [x, axis] = hasAxis
    ? [node.tensor(0), node.axis()]
    : [reshapeTo(node.tensor(0), [sizeOf(node.value(0).shape)]), 0];
  const elements = node.with([arrange(x, undefined, [axis, ...count(x.shape.length).toSpliced(axis, 1)])]).numbers(0);
  if (x.dtype === 'string' || (x.dtype === 'int64' && !elements.every(Number.isSafeInteger)))
    throw new StatusError('UNIMPLEMENTED', 'Unique of strings, or of integers past 2^53, is not supported.');
  const width = elements.length / x.shape[axis];
  const groups = new Map<string, { readonly row: number[]; readonly members: number[] }>();
  for (const i of count(x.shape[axis])) {
    const row = elements.slice(i * width, (i + 1) * width);
    if (groups.has(row.join())) groups.get(row.join())!.members.push(i);
    else groups.set(row.join(), { row, members: [i] });
  }
  const found = [...groups.values()];
  if (node.flag('sorted', true)) found.sort((a, b) => a.row.map((value, i) => value - b.row[i]).find(Boolean) ?? 0);
  const inverse = count(x.shape[axis]);
  found.forEach(({ members }, group) => members.forEach((member) => (inverse[member] = group)));
  const firsts = found.map(({ members }) => members[0]);
  return [
    takeAlong(x, axis, firsts),
    knownInts(firsts),
    knownInts(inverse),
    knownInts(found.map(({ members }) => members.length)),
  ];
}

export const SELECTION: Rules = {
  NonZero(node) {
    const shape = node.value(0).rank === 0 ? [1] : node.value(0).shape;
    const positions = truePositions(node, 0);
    const coordinates = stridesOf(shape).flatMap((stride, axis) =>
      positions.map((position) => Math.floor(position / stride) % shape[axis]),
    );
    return knownInts(coordinates, [shape.length, positions.length]);
  },
  Compress(node) {
    const x = node.tensor(0);
    const hasAxis = node.node.attributes.has('axis');
    return takeAlong(hasAxis ? x : reshapeTo(x, [sizeOf(x.shape)]), hasAxis ? node.axis() : 0, truePositions(node, 1));
  },
  NonMaxSuppression: nonMaxSuppression,
  Unique: unique,
};
