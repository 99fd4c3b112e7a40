// Tensors as text.
import type { InspectOptions } from 'node:util';
import { Future } from '../base/async/future.js';
import { infoOf, widen, type DType } from '../base/dtype.js';
import type { Scalar } from '../base/literal.js';
import { sizeOf, stridesOf, type HostTensor } from '../base/shape.js';
import { invalid, printable, printableLines, statusOf } from '../base/status.js';
import type { TensorHandle } from './handle.js';
import { readValues } from './read.js';

const MAX_SHOWN = 100;
const MAX_STRING = 40;

/** `heading`, followed by the values cut short or by why there are none. It waits for threads, and never throws. */
export function describeTensor(tensor: TensorHandle, heading: string, options: InspectOptions): string {
  // Error messages ask for one line, and must not wait for a device.
  if (options.breakLength === Infinity && options.compact === true) return heading;
  const text = summarize(tensor);
  return text.includes('\n') ? `${heading}\n${text}` : `${heading} ${text}`;
}

export function summarize(tensor: TensorHandle): string {
  const { storage, runtime, dtype, shape } = tensor;
  const { device } = storage;
  if (tensor.disposed) return '<disposed>';
  if (runtime.closed) return '<context closed>';
  try {
    if (storage.error) throw storage.error;
    if (
      device.definition.summary &&
      !storage.pending &&
      !storage.isVirtual &&
      (device.isCustom || dtype !== 'resource')
    ) {
      const summary = String(
        device.hooks.ask('summary', () => device.definition.summary!(storage.payload, device.host)),
      );
      return printableLines(summary);
    }
    const { inner, parts } = tensor;
    if (inner) return summarize(inner);
    if (parts && (device.hasParts || dtype === 'resource')) return summarizeParts(tensor, parts);
    if (dtype === 'resource') return tensor.assigned ? summarize(tensor.assigned) : '<unassigned>';
    const data = readValues(tensor, 'borrow');
    if (!(data instanceof Future)) return formatValues({ dtype, shape, data });
    if (!runtime.scheduler.blockUntil(() => data.state !== 'pending'))
      return '<on an asynchronous device: await its data>';
    return formatValues({ dtype, shape, data: data.get() });
  } catch (error) {
    const { code, message } = statusOf(error);
    return `<${code}: ${printable(message)}>`;
  }
}

function summarizeParts(tensor: TensorHandle, parts: readonly TensorHandle[]): string {
  const { components } = tensor.storage.device;
  const together = components.every(({ parsedName }) => parsedName.sharesAddressSpace(components[0].parsedName));
  const entries = parts.map((part, k) => {
    const { name, parsedName } = components[k] ?? part.storage.device;
    const label = `${together ? `${parsedName.type}:${parsedName.index}` : name}: `;
    return label + summarize(part).replaceAll('\n', `\n${' '.repeat(label.length + 2)}`);
  });
  return entries.some((entry) => entry.includes('\n')) ? `{ ${entries.join(',\n  ')} }` : `{ ${entries.join(', ')} }`;
}

function formatValues({ dtype, shape, data }: HostTensor): string {
  if (sizeOf(shape) === 0) return '[]';
  const strides = stridesOf(shape);
  const edge = sizeOf(shape) <= MAX_SHOWN ? Infinity : shape.length <= 2 ? 3 : 1;
  let budget = 2 * MAX_SHOWN;
  const format = (axis: number, offset: number): string => {
    if (axis === shape.length) return (budget--, formatElement(data[offset], dtype));
    const items: string[] = [];
    for (let i = 0; i < shape[axis]; i++) {
      if (budget > 0 && (i < edge || i >= shape[axis] - edge)) items.push(format(axis + 1, offset + i * strides[axis]));
      else {
        items.push('...');
        i = budget > 0 ? shape[axis] - edge - 1 : shape[axis];
      }
    }
    return `[${items.join(axis === shape.length - 1 ? ', ' : `,\n${' '.repeat(axis + 1)}`)}]`;
  };
  return format(0, 0);
}

function formatElement(element: Scalar, dtype: DType): string {
  const decode = infoOf(dtype)?.decode;
  const value = decode ? decode(element as number) : element;
  if (typeof value === 'string')
    return printable(JSON.stringify(value.length > MAX_STRING ? `${value.slice(0, MAX_STRING)}...` : value));
  if (dtype === 'bool') return String(value !== 0);
  if (Object.is(value, -0)) return '-0';
  return String(widen(dtype) === 'float32' ? Number((value as number).toPrecision(decode ? 5 : 7)) : value);
}

/** A tensor or variable joins text as its `label`. As a number it would be NaN, and `loss < 0.1` silently false. */
export function primitiveOf(label: string, hint: string, read: string): string {
  if (hint !== 'number') return label;
  throw invalid(`${label} is not a JavaScript number. Compute with ops such as mul and less, or read it with ${read}.`);
}
