// Where an op runs, and why. Nothing here changes anything.
import type { TensorSpec } from '../base/shape.js';
import { invalid, statusOf } from '../base/status.js';
import type { PlacementReason } from '../contract/explanation.js';
import type { Call } from '../core/call.js';
import type { Driver } from '../core/driver.js';
import type { Request } from '../core/registry.js';
import type { Runtime } from '../core/runtime.js';

export interface Placement {
  readonly device: Driver;
  readonly reason: PlacementReason;
}

export function place(call: Call, request: Request | undefined): Placement {
  const { runtime, signature, inputs } = call;
  const { devices, options } = runtime;
  const scoped = request && devices.deviceFor(request);
  let involvesCustom = scoped !== undefined && scoped.isCustom;
  let hasResource = false;
  let attractor: Driver | undefined;
  for (let i = 0; i < inputs.length; i++) {
    const { device } = inputs[i].storage;
    if (inputs[i].dtype === 'resource') hasResource = true;
    if (device.isCustom) involvesCustom = true;
    else if (device !== devices.host && !signature.isHostInput(i, inputs.length)) attractor ??= device;
  }

  const custom = involvesCustom ? placeOnCustom(call, request, scoped?.isCustom ? scoped : undefined) : undefined;
  if (custom) return custom;
  const resource = hasResource ? physicalResource(call) : undefined;
  if (resource) return { device: resource, reason: 'resource' };
  if (scoped) return { device: scoped, reason: 'scope' };
  if (attractor && !request && !options.tensorflowPlacement) return { device: attractor, reason: 'input' };
  return placeByRequest(runtime, request);
}

/** For what has no inputs to follow, such as a literal. */
export function placeByRequest(runtime: Runtime, request: Request | undefined): Placement {
  const { devices, options, defaultRequest } = runtime;
  const wanted = request ?? defaultRequest;
  if (!wanted) return { device: devices.host, reason: 'default' };
  const device = devices.find(wanted.text);
  if (device) return { device, reason: request ? 'scope' : 'default' };
  if (!options.softPlacement) {
    const source = request ? 'the scope' : 'defaultDevice';
    throw devices.missing(wanted.text, `Register it, name another in ${source}, or set softPlacement: true.`);
  }
  const candidates = devices.all.filter((d) => !d.isCustom && d.parsedName.sharesAddressSpace(wanted.name));
  const substitute =
    candidates.find(({ name }) => name === defaultRequest?.text) ??
    candidates.find(({ parsedName }) => parsedName.type === 'CPU') ??
    candidates.at(0);
  if (substitute) return { device: substitute, reason: 'soft' };
  throw devices.missing(wanted.text, 'Soft placement keeps the job, replica and task, so correct those.');
}

/** Undefined if the op is to run on a physical device, although a custom one is involved. */
function placeOnCustom(call: Call, request: Request | undefined, scoped: Driver | undefined): Placement | undefined {
  // A group's own ops may take tensors from anywhere; only its wrappers come before it.
  const holder = outermostHolder(call, call.signature.role === 'group' ? scoped : undefined);
  if (holder?.custom.pin) {
    if (asksToPin(holder, call, request)) return { device: holder, reason: 'pin' };
    return scoped && { device: scoped, reason: 'scope' };
  }
  const resource = call.inputs.find(isHandle)?.storage.device;
  if (holder && resource?.isCustom && (holder === scoped || !scoped?.covers(holder))) {
    return { device: holder, reason: holder === resource ? 'resource' : 'input' };
  }
  if (scoped)
    return holder !== scoped && holder?.covers(scoped)
      ? { device: holder, reason: 'input' }
      : { device: scoped, reason: 'scope' };
  return holder && !request && !resource ? { device: holder, reason: 'input' } : undefined;
}

/** The outermost custom device that holds an input. With `above`, only it and its wrappers count. */
function outermostHolder({ inputs }: Call, above: Driver | undefined): Driver | undefined {
  let holder: Driver | undefined;
  for (let i = 0; i < inputs.length; i++) {
    const { device } = inputs[i].storage;
    if (!device.isCustom || (above && !device.covers(above))) continue;
    if (!holder || device.covers(holder)) holder = device;
    else if (!holder.covers(device)) {
      throw invalid(
        `the inputs are on ${holder.label} and ${device.label}, two custom devices of which neither wraps the other. ` +
          `Move one of them first with .to(device).`,
      );
    }
  }
  return holder;
}

function asksToPin(
  device: Driver,
  { signature: { name }, attrs, runtime }: Call,
  request: Request | undefined,
): boolean {
  try {
    return (
      device.hooks.ask('pin', () => device.custom.pin!({ name, attrs, requested: request?.text ?? '' }), name) === true
    );
  } catch (error) {
    runtime.options.onWarning(
      `The pin hook of ${device.label} failed on ${name}, and counts as false: ${statusOf(error).message}`,
    );
    return false;
  }
}

function isHandle({ dtype }: TensorSpec): boolean {
  return dtype === 'resource';
}

function physicalResource({ inputs }: Call): Driver | undefined {
  const homes = new Set(inputs.filter(isHandle).map((handle) => handle.backing));
  const [home, other] = [...homes].filter(({ isCustom }) => !isCustom);
  if (!other) return home;
  throw invalid(
    `it takes variables on both ${home.label} and ${other.label}. Read one of them, or keep both on one device.`,
  );
}
