// Devices and helpers for tests that go through every op record.
import {
  ALL_TYPES,
  defineDevice,
  runReference,
  STANDARD_OPS,
  type Context,
  type DeviceHost,
  type DeviceOp,
  type DType,
  type HostTensor,
  type OpRecord,
  type OpSample,
  type OpSpec,
  type Tensor,
  type TensorData,
} from 'tensoryard';

/** A device that runs reference kernels: those of the ops that `accepts` names, or all, composite ones included. */
export function referenceDevice(name: string, accepts: (name: string, op: OpSpec) => boolean = () => true) {
  const run = (op: DeviceOp<TensorData>, host: DeviceHost) =>
    runReference(
      host.record(op.name)!,
      op,
      op.inputs.map(({ payload }) => payload),
    );
  const supports = (op: OpSpec) => accepts(op.name, op);
  const composites = STANDARD_OPS.filter(({ composite }) => composite);
  return defineDevice({
    name,
    dtypes: ALL_TYPES,
    copyIn: ({ data }): TensorData => data,
    copyOut: (data) => data,
    kernels: Object.fromEntries(composites.map(({ name }) => [name, { supports, run }])),
    supports,
    execute: run,
  });
}

export function upload(ctx: Context, { dtype, shape, data }: HostTensor, device?: string): Tensor {
  return ctx.tensor(data, { dtype, shape, device, bits: data instanceof Uint16Array });
}

export function download(tensor: Tensor): HostTensor {
  return { dtype: tensor.dtype, shape: tensor.shape, data: tensor.dataSync() };
}

/** The dtypes of a record's main type attribute. An op without one has a single set of samples. */
export function dtypesOf(record: OpRecord): readonly DType[] {
  if (record.inputs[0]?.type === 'bool' && !('T' in record.attrs)) return ['bool'];
  return Object.values(record.attrs).find(({ allowed }) => allowed)?.allowed ?? ['bool'];
}

export function samplesOf(record: OpRecord, dtypes = dtypesOf(record)): (OpSample & { label: string })[] {
  return dtypes.flatMap((dtype) =>
    record.samples!(dtype).map((sample, i) => ({ ...sample, label: `${dtype} sample ${i}` })),
  );
}

/** Rows for `test.each`. */
export function recordsWhere(wanted: (record: OpRecord) => unknown = () => true): [string, OpRecord][] {
  return STANDARD_OPS.filter(wanted).map((record) => [record.name, record]);
}
