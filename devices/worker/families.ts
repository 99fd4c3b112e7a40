// Lets the stand-ins of hosted devices that lend to each other find one another.
import type { Context, DeviceHost } from '../../sdk/index.js';
import type { Remote } from './remote.js';

/** A symbol, so that no device outside this module is taken for a relative. */
const symbols = new Map<string, symbol>();
const members = new WeakMap<Context, Map<string, Remote>>();

export function familyNamed(name: string): symbol {
  return symbols.get(name) ?? symbols.set(name, Symbol(name)).get(name)!;
}

/** By full name. */
export function membersIn({ context }: DeviceHost): Map<string, Remote> {
  return members.get(context) ?? members.set(context, new Map()).get(context)!;
}
