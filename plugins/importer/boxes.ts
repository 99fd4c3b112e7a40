// Non-maximum suppression, on boxes that have been read. It rounds each step to float32, as the usual kernels do.

const { fround, max, min } = Math;

export interface Box {
  readonly index: number;
  readonly score: number;
}

export interface Suppression {
  /** How many boxes to choose. */
  readonly most: number;
  readonly threshold: number;
  /** A score must be above it. */
  readonly lowest: number;
  /** Above 0, an overlap lowers a score. Otherwise one over the threshold drops the box. */
  readonly sigma: number;
}

interface Candidate extends Box {
  /** Top, left, bottom and right. */
  readonly edges: readonly number[];
  score: number;
  /** How many of the chosen boxes it has been compared with. */
  compared: number;
}

const areaOf = ([top, left, bottom, right]: readonly number[]): number =>
  fround(max(fround(bottom - top), 0) * max(fround(right - left), 0));

/** Their intersection over their union. */
function overlapOf({ edges: a }: Candidate, { edges: b }: Candidate): number {
  const shared = areaOf([max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])]);
  return shared > 0 ? fround(shared / fround(fround(areaOf(a) + areaOf(b)) - shared)) : 0;
}

/** The best comes last, and among equals the first box. */
const byScore = (a: Candidate, b: Candidate): number => a.score - b.score || b.index - a.index;

/** The chosen boxes, best first. @param corners Two opposite corners of each. */
export function suppressOverlaps(
  corners: readonly number[],
  scores: readonly number[],
  { most, threshold, lowest, sigma }: Suppression,
): Box[] {
  const candidates = scores.map((score, index): Candidate => {
    const [y1, x1, y2, x2] = corners.slice(4 * index, 4 * index + 4);
    return { index, score, edges: [min(y1, y2), min(x1, x2), max(y1, y2), max(x1, x2)], compared: 0 };
  });
  const waiting = candidates.filter(({ score }) => score > lowest).sort(byScore);
  const chosen: Candidate[] = [];
  for (let box; chosen.length < most && (box = waiting.pop());) {
    const { score } = box;
    for (let i = chosen.length - 1; i >= box.compared && box.score > lowest; i--) {
      const overlap = overlapOf(box, chosen[i]);
      if (sigma > 0) box.score = fround(box.score * fround(Math.exp((-0.5 / sigma) * overlap * overlap)));
      else if (overlap > threshold) box.score = -Infinity;
    }
    box.compared = chosen.length;
    if (box.score === score) chosen.push(box);
    else if (box.score > lowest) waiting.splice(waiting.findLastIndex((other) => byScore(other, box) < 0) + 1, 0, box);
  }
  return chosen;
}
