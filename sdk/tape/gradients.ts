// Applies an op record's gradient, and brings each gradient to the device of its input.
import { StatusError } from '../base/status.js';
import type { Attrs } from '../contract/attrs.js';
import type { InputGradients } from '../contract/op.js';
import type { Tensor } from '../contract/tensor.js';
import type { Driver } from '../core/driver.js';
import type { TensorHandle } from '../core/handle.js';
import { describeInputs, isRagged, variesByPart } from '../dispatch/check.js';
import { dispatch, moveTensor } from '../dispatch/dispatcher.js';
import { layOutLike } from '../dispatch/layouts.js';
import type { Signature } from '../ops/signature.js';
import type { Backward } from './entry.js';

export function backwardOf(signature: Signature, attrs: Attrs, device: Driver): Backward {
  return (inputs, outputs, upstream, arrived) => {
    const { record, name, role } = signature;
    if (!record.gradient) {
      throw new StatusError(
        'UNIMPLEMENTED',
        `${name} has no gradient. Put stopGradient on its result, or give it one with ctx.customGradient.`,
        { op: name },
      );
    }
    const group = device.backing;
    const splits = group.hasParts && role !== 'group' && role !== 'variable';
    if (splits && (variesByPart({ signature, inputs }) || outputs.some(isRagged))) {
      return backwardByPart(
        group,
        (component) => backwardOf(signature, attrs, component),
        inputs,
        outputs,
        upstream,
        arrived,
      );
    }
    return record.gradient({ inputs, specs: describeInputs({ signature, inputs }), attrs, outputs }, upstream, arrived);
  };
}

/** Gradients are written for known shapes, so an op whose parts differ is differentiated on each component in turn. */
function backwardByPart(
  group: Driver,
  backwardOn: (component: Driver) => Backward,
  ...call: Parameters<Backward>
): InputGradients {
  const [inputs, outputs, upstream, arrived] = call;
  const { runtime, components } = group;
  const split = (tensor: Tensor): readonly TensorHandle[] =>
    (tensor as TensorHandle).backing === group
      ? partsOf(tensor as TensorHandle, group)
      : components.map(() => tensor as TensorHandle);
  const [inputParts, outputParts, upstreamParts] = [inputs, outputs, upstream].map((tensors) => tensors.map(split));
  const on = <T>(k: number, fn: () => T): T =>
    runtime.scopes.within({ request: runtime.devices.requestFor(components[k].name) }, fn);
  const perPart = components.map((component, k) => {
    const pick = (tensors: readonly (readonly TensorHandle[])[]): TensorHandle[] => tensors.map((parts) => parts[k]);
    return on(k, () => backwardOn(component)(pick(inputParts), pick(outputParts), pick(upstreamParts), arrived));
  });
  return inputs.map((_, i) => {
    if (!perPart[0][i]) return null;
    return () =>
      dispatch(
        runtime,
        'PackParts',
        perPart.map((gradients, k) => on(k, gradients[i]!)),
        undefined,
        group,
      )[0];
  });
}

function partsOf(tensor: TensorHandle, group: Driver): TensorHandle[] {
  return dispatch(group.runtime, 'UnpackParts', [tensor], { num: group.components.length }, group);
}

/** `gradient` where `source` is. On a mesh it is split at least as far, so that the backward pass divides its work as the forward one did. */
export function land(gradient: TensorHandle, source: TensorHandle): TensorHandle {
  const moved = moveBeside(gradient, source);
  return source.backing.hasLayouts ? layOutLike([moved], [source], 'lazy', 'a gradient')[0] : moved;
}

/** A value that every component used gets the sum of their gradients. */
function moveBeside(gradient: TensorHandle, source: TensorHandle): TensorHandle {
  const { device } = source.storage;
  const { runtime } = device;
  const [from, to] = [gradient.backing, source.backing];
  if (gradient.storage.device === device && !gradient.storage.isVirtual) return gradient;
  if (from !== to && from.hasParts) {
    const parts = partsOf(gradient, from).map((part) => land(part, source));
    return parts.length === 1 ? parts[0] : dispatch(runtime, 'AddN', parts, undefined, device)[0];
  }
  // Values can be read off a group only if it has one component.
  const packs = from !== to && to.hasParts && to.components.length === 1;
  return moveTensor(packs ? dispatch(runtime, 'PackParts', [gradient], undefined, to)[0] : gradient, device);
}
