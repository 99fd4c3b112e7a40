// Calls on one task. This is the only module that knows of gRPC.
import { createRequire } from 'node:module';
import type * as Grpc from '@grpc/grpc-js';
import { loadPeer, STATUS_CODES, StatusError } from '../../sdk/index.js';
import { codecOf, METHODS, type Method, type Responses } from './schema.js';
import { timerMs } from './spec.js';

export interface Transport {
  /**
   * There is no call without a deadline. It fails with a StatusError.
   * @param request A message, or its bytes.
   */
  call<M extends Method>(method: M, request: object, timeoutMs: number, signal?: AbortSignal): Promise<Responses[M]>;
  /** Cancels the calls that are under way. */
  close(): void;
}

/** The call's own deadline has passed. An op may fail with the same code on a server that is well. */
export class Overdue extends StatusError {
  constructor(timeoutMs: number) {
    super('DEADLINE_EXCEEDED', `no answer within ${timeoutMs} ms.`);
  }
}

/** Timers may fire a little early. */
const SLACK_MS = 10;
const PEERS = '@grpc/grpc-js protobufjs';

const CHANNEL_OPTIONS = {
  // The default is 4 MiB.
  'grpc.max_receive_message_length': -1,
  'grpc-node.flow_control_window': 16 << 20,
  // A shared connection would bring along its wait after earlier failures.
  'grpc.use_local_subchannel_pool': 1,
  'grpc.initial_reconnect_backoff_ms': 100,
  'grpc.max_reconnect_backoff_ms': 1000,
  'grpc.enable_retries': 0,
  'grpc.enable_channelz': 0,
  // Only the address that was given is ever dialled.
  'grpc.enable_http_proxy': 0,
  'grpc.service_config_disable_resolution': 1,
};

const asIs = (bytes: Buffer): Buffer => bytes;

/** It connects on the first call, and an idle one does not keep the process alive. */
export function grpcTransport(address: string): Transport {
  const grpc = loadPeer('connectCluster', PEERS, () => createRequire(import.meta.url)('@grpc/grpc-js') as typeof Grpc);
  // A missing package must not pass for a task's failure.
  codecOf('Empty');
  const client = new grpc.Client(`dns:${address}`, grpc.credentials.createInsecure(), CHANNEL_OPTIONS);
  const calls = new Set<() => void>();
  let closed = false;
  const send = (path: string, bytes: Buffer, timeoutMs: number, signal?: AbortSignal): Promise<Buffer> =>
    new Promise((resolve, reject) => {
      if (closed || signal?.aborted) throw new StatusError('CANCELLED', 'the call was cancelled.');
      const cancel = (): void => call.cancel();
      const options = { deadline: Date.now() + timerMs(timeoutMs) };
      const call = client.makeUnaryRequest(path, asIs, asIs, bytes, options, (error, reply) => {
        calls.delete(cancel);
        signal?.removeEventListener('abort', cancel);
        if (!error) return resolve(reply!);
        const code = STATUS_CODES[error.code] ?? 'UNKNOWN';
        // The server's own timer for the deadline may come first, and cancels the call.
        const isOverdue =
          (code === 'DEADLINE_EXCEEDED' || code === 'CANCELLED') && Date.now() >= options.deadline - SLACK_MS;
        reject(
          isOverdue
            ? new Overdue(timeoutMs)
            : new StatusError(code, error.details.replace(/ *Resolution note: *$/, '')),
        );
      });
      calls.add(cancel);
      signal?.addEventListener('abort', cancel);
    });
  return {
    async call(method, request, timeoutMs, signal) {
      const [service, requestType, responseType] = METHODS[method];
      const bytes = Buffer.isBuffer(request) ? request : codecOf(requestType).encode(request);
      return codecOf<never>(responseType).decode(await send(service + method, bytes, timeoutMs, signal));
    },
    close() {
      closed = true;
      for (const cancel of calls) cancel();
      client.close();
    },
  };
}
