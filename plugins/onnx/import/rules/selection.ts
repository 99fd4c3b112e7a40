// Ops whose results have a shape that depends on data. They read that data, so a model with one runs op by op.
import { formatShape, invalid, sameShape, sizeOf, stridesOf, StatusError } from '../../../../sdk/index.js';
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
  const [corners, scores] = [node.numbers(0), node.numbers(1)];
  const [most, maxOverlap, minScore] = [node.number(2, 0), node.number(3, 0), node.number(4, -Infinity)];
  const isCentred = node.flag('center_point_box');
  const spansOf = (box: number): number[][] =>
    [0, 1].map((axis) => {
      const [a, b] = [corners[4 * box + axis], corners[4 * box + axis + 2]];
      return isCentred ? [a - b / 2, a + b / 2] : [Math.min(a, b), Math.max(a, b)];
    });
  const areaOf = (spans: number[][]): number => spans.reduce((area, [low, high]) => area * Math.max(0, high - low), 1);
  const overlaps = (a: number[][], b: number[][]): boolean => {
    const shared = areaOf(a.map(([low, high], axis) => [Math.max(low, b[axis][0]), Math.min(high, b[axis][1])]));
    return Math.fround(shared / (areaOf(a) + areaOf(b) - shared)) > maxOverlap;
  };
  const selected: number[] = [];
  for (let row = 0; row < images * classes && boxes > 0; row++) {
    const [image, kept] = [Math.floor(row / classes), [] as number[][][]];
    const scoreOf = (box: number): number => scores[row * boxes + box];
    for (const box of count(boxes)
      .filter((each) => scoreOf(each) > minScore)
      .sort((a, b) => scoreOf(b) - scoreOf(a))) {
      if (kept.length >= most) break;
      const spans = spansOf(image * boxes + box);
      if (kept.some((other) => overlaps(spans, other))) continue;
      kept.push(spans);
      selected.push(image, row % classes, box);
    }
  }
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
