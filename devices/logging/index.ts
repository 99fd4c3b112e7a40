// tensoryard/devices/logging: a wrapper that reports each op and where it ran.
import { onRejection } from '../../kit/index.js';
import {
  ALL_TYPES,
  checkOptions,
  invalid,
  option,
  wrapDevice,
  type CustomDevice,
  type DeviceHost,
  type DeviceRef,
  type Explanation,
  type StatusError,
  type Tensor,
  type Wrapped,
} from '../../sdk/index.js';
import { formatEvent, type LoggedTensor, type LogEvent } from './events.js';

export * from './events.js';

export interface LoggingOptions {
  /** Default: `LOG:0`. */
  readonly name?: string;
  /** Default: `CPU:0`. */
  readonly over?: DeviceRef;
  /** Gets each event as the op is dispatched. Default: prints one line for it. */
  readonly sink?: (event: LogEvent) => void;
  /** Refuses ops that reach it only through their inputs, outside any device scope. */
  readonly strictScope?: boolean;
}

const OPTIONS = { name: option.string, over: option.device, sink: option.function, strictScope: option.boolean };

export function loggingDevice(options?: LoggingOptions): CustomDevice<Wrapped> {
  checkOptions('loggingDevice', options, OPTIONS);
  const {
    name = 'LOG:0',
    over,
    sink = (event: LogEvent) => console.log(formatEvent(event)),
    strictScope = false,
  } = options ?? {};
  const tell = (event: LogEvent, host: DeviceHost): void =>
    onRejection(sink(event), (thrown) => host.fail(event.op, thrown, 'sink'));
  return wrapDevice({
    name,
    over,
    dtypes: ALL_TYPES,
    takesComposites: true,
    execute(op, next, host) {
      if (strictScope && op.requested === '') {
        throw invalid(
          `${op.name} has an input on ${name}, which has strictScope. Run it inside ctx.device('${name}', ...).`,
        );
      }
      const event = {
        kind: 'op',
        op: op.name,
        device: host.name,
        requested: op.requested,
        attrs: op.attrs,
        inputs: op.inputs.map(logged),
      } as const;
      let placement: Explanation;
      let outputs: Tensor[];
      try {
        placement = host.explain(op.name, op.inputs, op.attrs, host.over!);
        outputs = next(op);
      } catch (error) {
        tell({ ...event, outputs: [], ranOn: [], error: error as StatusError }, host);
        throw error;
      }
      tell({ ...event, outputs: outputs.map(logged), ranOn: [...new Set(devicesOf(placement))], placement }, host);
      return outputs;
    },
    onCopy: (direction, tensor, host) => tell(copyEvent(direction, tensor, host), host),
  });
}

function logged({ dtype, shape, device, layout }: Tensor): LoggedTensor {
  return { dtype, shape, device, ...(layout && { layout }) };
}

function devicesOf({ device, children }: Explanation): string[] {
  return children.length === 0 ? [device] : children.flatMap(devicesOf);
}

function copyEvent(direction: 'in' | 'out', tensor: Tensor, host: DeviceHost): LogEvent {
  const [kind, op] = direction === 'in' ? (['copyIn', 'CopyIn'] as const) : (['copyOut', 'CopyOut'] as const);
  return { kind, op, device: host.name, requested: '', attrs: {}, inputs: [logged(tensor)], outputs: [], ranOn: [] };
}
