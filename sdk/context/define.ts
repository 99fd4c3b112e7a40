// Checks a device's definition.
import { ALL_TYPES, isFloat, type ValueType } from '../base/dtype.js';
import { completeName } from '../base/names.js';
import { checkMembers, checkOptions, isObject, option, type OptionRule } from '../base/options.js';
import { invalid, show } from '../base/status.js';
import type { CustomDevice, Device, PhysicalDevice } from '../contract/device.js';
import type { AnyDTypes, LooseKernels, OpAttrs, OpName, StrictKernels } from '../contract/op-types.js';
import type { AttrsByOp, OpRecord } from '../contract/op.js';

const hooks = (...names: string[]): Record<string, OptionRule> =>
  Object.fromEntries(names.map((name) => [name, option.function]));

const DTYPES = option.listOf(option.oneOf(...ALL_TYPES));
const COMMON = {
  name: option.required(option.string),
  kind: option.oneOf('physical', 'custom'),
  ops: option.array,
  dtypes: DTYPES,
  properties: option.object,
  copyIn: option.required(option.function),
  copyOut: option.required(option.function),
  ...hooks('open', 'methods', 'release', 'sync', 'summary', 'memory', 'compile', 'dispose'),
};
const PHYSICAL = {
  precision: option.object,
  independentCopies: option.boolean,
  compilesWithoutKernels: option.boolean,
  ignoresConstants: option.boolean,
  kernels: option.object,
  hostMemory: option.boolean,
  separateMemory: option.boolean,
  loans: option.object,
  ownKernelsOnly: option.boolean,
  fuses: option.boolean,
  fusesCasts: option.boolean,
  ...hooks(
    'supports',
    'execute',
    'ready',
    'load',
    'adopt',
    'copyFrom',
    'allReduce',
    'collective',
    'runModuleKernel',
    'clearCaches',
    'mayEvict',
    'compiles',
  ),
};
const CUSTOM = {
  execute: option.required(option.function),
  over: option.device,
  traceable: option.boolean,
  takesComposites: option.boolean,
  timeoutMs: option.duration,
  components: option.listOf(option.device),
  ...hooks('describe', 'pin', 'unwrap', 'pack', 'unpack', 'layoutOf'),
};
const KERNEL = { run: option.required(option.function), dtypes: DTYPES, supports: option.function };
const FLOATS = ALL_TYPES.filter(isFloat);
const PRECISION = Object.fromEntries(FLOATS.map((dtype) => [dtype, option.oneOf(...FLOATS)]));
const LOANS = Object.fromEntries(['lend', 'borrow', 'reclaim'].map((name) => [name, option.required(option.function)]));

/** Members that are of no use without another. */
const NEEDS = [
  ['supports', 'execute'],
  ['copyFrom', 'family'],
  ['loans', 'family'],
  ['allReduce', 'family'],
  ['collective', 'family'],
  ['compiles', 'compile'],
  ['compilesWithoutKernels', 'compiles'],
  ['traceable', 'components'],
  ['over', 'unwrap'],
  ['layoutOf', 'traceable'],
  ['layoutOf', 'describe'],
  ['components', 'pack'],
  ['components', 'unpack'],
];

export function checkDevice(device: unknown): asserts device is Device {
  if (!isObject(device)) {
    const remedy =
      typeof device === 'function' ? 'Call the factory first.' : 'Make one with defineDevice or wrapDevice.';
    throw invalid(`${show(device)} is not a device. ${remedy}`);
  }
  const where = typeof device.name === 'string' ? `Device ${device.name}` : 'A device';
  const [own, other] = device.kind === 'custom' ? [CUSTOM, PHYSICAL] : [PHYSICAL, CUSTOM];
  checkMembers(where, device, { ...COMMON, ...own });
  completeName(device.name as string);
  for (const member in other) {
    if (device[member] === undefined || member in own) continue;
    const kind = own === CUSTOM ? 'physical' : 'custom';
    throw invalid(`${where}: only a ${kind} device has ${member}. Remove it, or set kind: '${kind}'.`);
  }
  for (const [member, needed] of NEEDS) {
    if (device[member] !== undefined && device[needed] === undefined) {
      throw invalid(`${where}: it has ${member} but no ${needed}. Add that too.`);
    }
  }
  checkOptions(`${where}, precision`, device.precision, PRECISION);
  if (device.loans) checkMembers(`${where}, loans`, device.loans, LOANS);
  for (const [op, kernel] of Object.entries(device.kernels ?? {}))
    checkOptions(`${where}, kernel ${op}`, kernel, KERNEL);
}

/**
 * A faulty physical device is tried as a custom one too, and the compiler may report that failure. Refusing each kernel
 * puts the report on the kernel's line, with a hint.
 */
type WithoutKernels<Custom> = Custom & { readonly kernels?: Readonly<Record<string, RefusedKernel>> };
type RefusedKernel = 'is in a custom device, is mistyped, or is not an op. Check its spelling';

/** Checks a device and infers its types. The payload is whatever `copyIn` returns. */
export function defineDevice<
  Payload,
  Methods = unknown,
  const DTypes = AnyDTypes<OpName> & Record<string, readonly ValueType[]>,
>(
  device: Omit<PhysicalDevice<Payload, Methods>, 'kernels'> & { readonly kernels?: LooseKernels<Payload, DTypes> },
): PhysicalDevice<Payload, Methods>;
export function defineDevice<Payload, Methods = unknown>(
  device: CustomDevice<Payload, Methods>,
): CustomDevice<Payload, Methods>;
export function defineDevice(device: unknown): Device {
  checkDevice(device);
  return device;
}

/** `defineDevice` as tensoryard/plugin types it: each kernel is for an op in `OpAttrs` or in the device's `ops`. */
export interface StrictDefineDevice {
  <
    Payload,
    Methods = unknown,
    const Ops extends readonly OpRecord[] = readonly OpRecord[],
    const DTypes = AnyDTypes<OpName | keyof AttrsByOp<Ops[number]>>,
  >(
    device: Omit<PhysicalDevice<Payload, Methods>, 'kernels' | 'ops'> & {
      readonly ops?: Ops;
      readonly kernels?: StrictKernels<Payload, DTypes, OpAttrs & AttrsByOp<Ops[number]>>;
    },
  ): PhysicalDevice<Payload, Methods>;
  <Payload, Methods = unknown>(device: WithoutKernels<CustomDevice<Payload, Methods>>): CustomDevice<Payload, Methods>;
}
