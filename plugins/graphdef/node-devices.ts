// What becomes of the nodes' `device` fields.
import { isMap } from 'node:util/types';
import { checkValue, DeviceName, option, type DeviceRef, type OptionRule } from '../../sdk/index.js';

/**
 * - `keep`: each field is a device scope around its node.
 * - `clear`: the fields are ignored.
 * - An object maps names or patterns, such as `GPU`, to other devices. The first match counts; other fields are kept.
 * - A function is asked about every node, also those with an empty field.
 *
 * Null clears a field.
 */
export type NodeDevices =
  | 'keep'
  | 'clear'
  | Readonly<Record<string, DeviceRef | null>>
  | ((device: string, node: { readonly name: string; readonly op: string }) => DeviceRef | null);

/** The scope for a node, if it has one. */
export type DeviceChooser = (node: {
  readonly name: string;
  readonly op: string;
  readonly device?: string;
}) => string | undefined;

const TARGET = option.rule(
  'a device name, a handle from ctx.register, or null',
  (value) => value === null || option.device.accepts(value),
);

export const NODE_DEVICES: OptionRule = option.rule(
  "'keep', 'clear', a function, or an object such as { 'GPU:0': 'CPU:1' }",
  (value) =>
    value === 'keep' ||
    value === 'clear' ||
    typeof value === 'function' ||
    (option.object.accepts(value) &&
      !isMap(value) &&
      Object.values(value as object).every((target) => TARGET.accepts(target))),
);

export function deviceChooser(devices: NodeDevices): DeviceChooser {
  if (devices === 'clear') return () => undefined;
  const choose = typeof devices === 'function' ? devices : byPattern(devices === 'keep' ? {} : devices);
  return ({ name, op, device = '' }) => {
    const chosen = choose(device, { name, op });
    checkValue('devices', 'the answer', chosen, TARGET);
    return (typeof chosen === 'string' ? chosen : chosen?.name) || undefined;
  };
}

function byPattern(targets: Readonly<Record<string, DeviceRef | null>>): (device: string) => DeviceRef | null {
  // The graph may name types that this context has never heard of.
  const parse = (text: string): DeviceName => DeviceName.parse(text, /(?<=^\/?)[A-Z][A-Z\d_]*\b/.exec(text) ?? []);
  const patterns = Object.entries(targets).map(([pattern, target]) => ({ pattern: parse(pattern), target }));
  return (device) => {
    const match = device === '' ? undefined : patterns.find(({ pattern }) => pattern.matches(parse(device)));
    return match ? match.target : device;
  };
}
