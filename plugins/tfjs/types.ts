// TF.js as the public functions see it. The types are structural, so any of its packages fits and none is imported.

/** The module `@tensorflow/tfjs-core` or `@tensorflow/tfjs`. */
export interface Tfjs<T extends TfjsTensor = TfjsTensor> {
  engine(): { makeTensorFromTensorInfo(info: never): T };
}

export interface TfjsTensor {
  readonly dataId: object;
  readonly shape: readonly number[];
  readonly dtype: string;
}
