// The inner loops of matrix products: WebAssembly's, or machine code with the same interface where a thread has it.
import type { DType } from '../../../sdk/index.js';
import { F32, type Lanes } from '../codegen/lanes.js';
import {
  renderMatmul,
  renderPack,
  TILE_BYTES,
  TILE_ROWS,
  type MatmulCode,
  type PackCode,
  type PackKind,
} from '../codegen/matmul.js';
import type { ThinMatmulCode } from '../codegen/thin-matmul.js';
import { MAX_INLINE_NS } from '../kernel.js';
import type { Machine } from '../machine.js';
import { template } from './steps.js';

/** An operand, stored as lines of adjacent elements: its rows, or its columns if it is `transposed`. */
export interface Layout {
  readonly transposed: boolean;
  /** Bytes from one line to the next. */
  readonly pitch: number;
  /** Only for a B that is narrower than the result, and code that `widens`. */
  readonly dtype?: DType;
  /** Only for an A, and code that `followsPointers`: each line holds only the 64-bit address of its row. */
  readonly isIndirect?: boolean;
}

/** B is read from panels, each a tile wide, that lie `panelStep` bytes apart. Pitches are in bytes. */
export interface TileCode {
  readonly lanes: Lanes;
  readonly tileRows: number;
  /** Bytes in one row of a panel. */
  readonly panelBytes: number;
  /** Rows of A that are multiplied in one call. */
  readonly rowBlock: number;
  /** Whether `packB` reads narrow dtypes. */
  readonly widens: boolean;
  readonly followsPointers: boolean;
  /** It may write up to 7 rows past `depth` in each panel. */
  packB(to: number, panelStep: number, from: number, layout: Layout, depth: number, columns: number): void;
  /** Packs a transposed A. */
  packA(to: number, from: number, pitch: number, depth: number, rows: number): void;
  /** C = A B, or C += A B. An A with no layout is what `packA` wrote. */
  multiply(
    a: number,
    layout: Layout | undefined,
    b: number,
    panelStep: number,
    c: number,
    cPitch: number,
    rows: number,
    columns: number,
    depth: number,
    adds: boolean,
  ): void;
}

/** Distances in bytes. `pixelStep` is between the inputs of neighbouring outputs, and `size` is the filter's width. */
export type DepthwiseSteps = Readonly<Record<'pixelBytes' | 'pixelStep' | 'lineStep' | 'tapStep' | 'size', number>>;

export interface DepthwiseCode {
  /** The channels must be a multiple of this. */
  readonly lanes: number;
  /** Makes `width` pixels of a line, each from `lines` by `taps` taps. `from` and `weights` are those of the first tap. */
  run(
    to: number,
    from: number,
    weights: number,
    width: number,
    steps: DepthwiseSteps,
    lines: number,
    taps: number,
  ): void;
}

/** Inner loops in the processor's own instructions, for float32 results. */
export interface MachineCode {
  readonly tiles: TileCode;
  readonly depthwise: DepthwiseCode;
  thin(dtype: DType, rows: number, transposed: boolean): ThinMatmulCode;
}

/**
 * An op that is cheap enough may run on the dispatching thread, which has no machine code. It must get the same bits
 * wherever it runs, so only costlier ones use that.
 */
export function machineCodeFor(machine: Machine, cost: number): MachineCode | undefined {
  return cost > MAX_INLINE_NS ? machine.loadMachineCode?.() : undefined;
}

/** @param cost That of the whole op. */
export function tileCodeFor(machine: Machine, lanes: Lanes, cost: number): TileCode {
  return (lanes === F32 && machineCodeFor(machine, cost)?.tiles) || portableTiles(machine, lanes);
}

const matmulCode = template<MatmulCode, [Lanes]>(renderMatmul);
const packCode = template<PackCode, [Lanes, PackKind]>(renderPack);

function portableTiles(machine: Machine, lanes: Lanes): TileCode {
  const code = matmulCode(machine, lanes);
  const { size } = lanes;
  const packedRow = TILE_ROWS * size;
  return {
    lanes,
    tileRows: TILE_ROWS,
    panelBytes: TILE_BYTES,
    rowBlock: 64,
    widens: false,
    followsPointers: false,
    packB(to, panelStep, from, { transposed, pitch }, depth, columns) {
      const packer = packCode(machine, lanes, transposed ? 'transposedB' : 'b');
      packer.pack(to, panelStep, from, pitch, depth, transposed ? columns : columns * size);
    },
    packA(to, from, pitch, depth, rows) {
      packCode(machine, lanes, 'transposedA').pack(to, depth * packedRow, from, pitch, depth, rows * size);
    },
    multiply(a, layout, b, panelStep, c, cPitch, rows, columns, depth, adds) {
      const [width, gap] = [columns * size, panelStep - depth * TILE_BYTES];
      const aRow = layout && !layout.transposed ? layout.pitch : size;
      const aDepth = layout ? (layout.transposed ? layout.pitch : size) : packedRow;
      const aTile = layout ? TILE_ROWS * aRow : depth * packedRow;
      code.multiply(a, aRow, aDepth, aTile, b, gap, c, cPitch, rows, width, depth, +adds);
    },
  };
}
