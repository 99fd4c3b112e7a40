// Lets worker devices of one family, which copy by lending memory to each other, find one another's clients.
import type { Context, DeviceHost } from '../../sdk/index.js';
import type { DeviceClient } from './client.js';

/** A symbol, so that no device outside this module can claim to be of the family. */
const symbols = new Map<string, symbol>();
const members = new WeakMap<Context, Map<string, DeviceClient>>();

export function familyNamed(name: string): symbol {
  return symbols.get(name) ?? symbols.set(name, Symbol(name)).get(name)!;
}

/** By full name. */
export function membersIn({ context }: DeviceHost): Map<string, DeviceClient> {
  return members.get(context) ?? members.set(context, new Map()).get(context)!;
}
