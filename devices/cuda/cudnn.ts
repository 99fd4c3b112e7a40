// Convolutions of float32 and their gradients, by cuDNN.
import { bytesOf, resolveWindow, sizeOf, type OpSpec, type Shape, type WindowAxis } from '../../sdk/index.js';
import { C, CUDNN } from './api.js';
import { findLibrary, NativeError, resultOf, type Library } from './native.js';
import type { Task } from './task.js';

type Role = 'image' | 'filter' | 'result';

interface Pass {
  readonly name: 'Forward' | 'BackwardData' | 'BackwardFilter';
  /** A direct algorithm, which sums in a fixed order. The Winograd and FFT ones lose digits, and spread a NaN. */
  readonly algorithm: number;
  /** cuDNN's two inputs and its output, each with its index among the op's inputs and output. */
  readonly operands: readonly (readonly [Role, number])[];
}

export const CONVOLUTIONS: ReadonlyMap<string, Pass> = new Map<string, Pass>([
  [
    'Conv2D',
    {
      name: 'Forward',
      algorithm: C.CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM,
      operands: [
        ['image', 0],
        ['filter', 1],
        ['result', 2],
      ],
    },
  ],
  [
    'Conv2DBackpropInput',
    {
      name: 'BackwardData',
      algorithm: C.CUDNN_CONVOLUTION_BWD_DATA_ALGO_1,
      operands: [
        ['filter', 1],
        ['result', 2],
        ['image', 3],
      ],
    },
  ],
  [
    'Conv2DBackpropFilter',
    {
      name: 'BackwardFilter',
      algorithm: C.CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1,
      operands: [
        ['image', 0],
        ['result', 2],
        ['filter', 3],
      ],
    },
  ],
]);

const [ONE, ZERO] = [Float32Array.of(1), Float32Array.of(0)];

/** A generated op on one float32 tensor and a list of integers. */
export type MoveTask = (name: string, from: Shape, to: Shape, list: number[]) => Task;

/** cuDNN pads both ends of an axis alike. This much more has to be added to the end of the image itself. */
const excessOf = ({ input, output, size, stride, dilation, before }: WindowAxis): number =>
  Math.max(0, (output - 1) * stride + (size - 1) * dilation + 1 - input - 2 * before);

/** Whether padding the end as much as the start would give the axis too many outputs. */
const isPaddedTooMuch = ({ input, output, size, stride, dilation, before }: WindowAxis): boolean =>
  input + 2 * before - ((size - 1) * dilation + 1) >= output * stride;

export class Cudnn {
  readonly #library: Library<typeof CUDNN>;
  readonly #handle: number;
  readonly #math: number;
  /** They are read during a call, so each call sets them anew. */
  readonly #descriptors: Readonly<Record<Role | 'convolution', number>>;

  private constructor(library: Library<typeof CUDNN>, handle: number, allowsTf32: boolean) {
    this.#library = library;
    this.#handle = handle;
    this.#math = allowsTf32 ? C.CUDNN_DEFAULT_MATH : C.CUDNN_FMA_MATH;
    this.#descriptors = {
      image: resultOf(library.cudnnCreateTensorDescriptor),
      result: resultOf(library.cudnnCreateTensorDescriptor),
      filter: resultOf(library.cudnnCreateFilterDescriptor),
      convolution: resultOf(library.cudnnCreateConvolutionDescriptor),
    };
  }

  /** Null if it or its cuBLAS is not installed, or it does not start with this driver and card. */
  static find(allowsTf32: boolean): Cudnn | null {
    const library = findLibrary({ files: ['libcudnn.so.9'], functions: { ...CUDNN, cudnnGetCudartVersion: '' } });
    if (typeof library === 'string') return null;
    // cuDNN asks the loader for the cuBLAS of its own CUDA version by its bare name, and ends the process if that fails.
    const major = Math.floor(library.raw.cudnnGetCudartVersion() / 1000);
    if (typeof findLibrary({ files: [`libcublas.so.${major}`], functions: {} }) === 'string') return null;
    const handle = resultOf(library.raw.cudnnCreate);
    return handle ? new Cudnn(library, handle, allowsTf32) : null;
  }

  /** Undefined for what it does not take. */
  taskOf({ name, attrs, inputs, outputs }: OpSpec, move: MoveTask): Task | undefined {
    const pass = CONVOLUTIONS.get(name)!;
    const specs = [...inputs, ...outputs];
    const [image, filter, result] = (['image', 'filter', 'result'] as const).map(
      (role) => specs[pass.operands.find(([own]) => own === role)![1]].shape,
    );
    if (outputs[0].dtype !== 'float32' || [image, filter, result].some((shape) => sizeOf(shape) === 0))
      return undefined;
    const { rows, columns } = resolveWindow(image, filter, attrs);
    if (isPaddedTooMuch(rows) || isPaddedTooMuch(columns)) return undefined;
    const excess = [0, excessOf(rows), excessOf(columns), 0];
    const padded = image.map((length, axis) => length + excess[axis]);
    const turned = [filter[3], ...filter.slice(0, 3)];
    const [cudnn, handle, described] = [this.#library, this.#handle, this.#descriptors];
    const describe = (): void => {
      const [layout, type] = [C.CUDNN_TENSOR_NHWC, C.CUDNN_DATA_FLOAT];
      const channelsFirst = ([count, height, width, channels]: Shape): Shape => [count, channels, height, width];
      cudnn.cudnnSetTensor4dDescriptor(described.image, layout, type, ...channelsFirst(padded));
      cudnn.cudnnSetTensor4dDescriptor(described.result, layout, type, ...channelsFirst(result));
      cudnn.cudnnSetFilter4dDescriptor(described.filter, type, layout, ...channelsFirst(turned));
      const window = (['before', 'stride', 'dilation'] as const).flatMap((member) => [rows[member], columns[member]]);
      cudnn.cudnnSetConvolution2dDescriptor(described.convolution, ...window, C.CUDNN_CROSS_CORRELATION, type);
      cudnn.cudnnSetConvolutionMathType(described.convolution, this.#math);
    };
    const [first, second, made] = pass.operands.map(([role]) => described[role]);
    let workspace: number;
    try {
      describe();
      const ask = cudnn[`cudnnGetConvolution${pass.name}WorkspaceSize`];
      workspace = resultOf((size) => ask(handle, first, second, described.convolution, made, pass.algorithm, size));
    } catch (error) {
      if (error instanceof NativeError) return undefined;
      throw error;
    }

    // The filter, and an image that needs padding, are converted on their way to cuDNN or back.
    const temporaries = [workspace];
    const operands = pass.operands.map(([role, slot], k) => {
      const isMade = k === 2;
      let conversion: Task | undefined;
      if (role === 'filter')
        conversion = isMade
          ? move('Transpose', turned, filter, [1, 2, 3, 0])
          : move('Transpose', filter, turned, [3, 0, 1, 2]);
      else if (role === 'image' && excess.some(Boolean))
        conversion = isMade
          ? move('Slice', padded, image, [0, 0, 0, 0])
          : move(
              'Pad',
              image,
              padded,
              excess.flatMap((after) => [0, after]),
            );
      const bytes = bytesOf({ dtype: 'float32', shape: role === 'filter' ? turned : padded });
      return { slot, conversion, isMade, used: conversion ? specs.length + temporaries.push(bytes) - 1 : slot };
    });
    const conversions = operands.flatMap(({ conversion }) => conversion ?? []);
    return {
      sources: conversions.flatMap(({ sources }) => sources),
      temporaries,
      launches: conversions.reduce((total, { launches }) => total + launches, 1),
      work: sizeOf(result) * sizeOf(filter.slice(0, 3)),
      issue(addresses, stream) {
        const [x, y, z] = operands.map(({ used }) => addresses[used]);
        for (const { slot, conversion, isMade, used } of operands)
          if (!isMade) conversion?.issue([addresses[slot], 0, addresses[used]], stream);
        describe();
        cudnn.cudnnSetStream(handle, stream);
        const method = [described.convolution, pass.algorithm, addresses[specs.length], workspace];
        cudnn[`cudnnConvolution${pass.name}`](handle, ONE, first, x, second, y, ...method, ZERO, made, z);
        operands[2].conversion?.issue([z, 0, addresses[operands[2].slot]], stream);
      },
    };
  }

  close(): void {
    const [{ raw }, { image, result, filter, convolution }] = [this.#library, this.#descriptors];
    for (const tensor of [image, result]) raw.cudnnDestroyTensorDescriptor(tensor);
    raw.cudnnDestroyFilterDescriptor(filter);
    raw.cudnnDestroyConvolutionDescriptor(convolution);
    raw.cudnnDestroy(this.#handle);
  }
}
