// Calls on one task. This is the only module that knows of gRPC.
import { createRequire } from 'node:module';
import type * as Grpc from '@grpc/grpc-js';
import { onAbort, setDeadline } from '../../kit/index.js';
import { loadPeer, STATUS_CODES, StatusError } from '../../sdk/index.js';
import { codecOf, METHODS, type Method, type Responses } from './schema.js';

export interface GrpcTransport {
  /**
   * There is no call without a deadline. It fails with a StatusError.
   * @param request A message, or its bytes.
   */
  call<M extends Method>(method: M, request: object, timeoutMs: number, signal?: AbortSignal): Promise<Responses[M]>;
  /** Ends the calls that are under way with `reason`. Default: CANCELLED. */
  close(reason?: StatusError): void;
}

/** The call's own deadline has passed. It has a class since an op can fail with the same code on a healthy server. */
export class Overdue extends StatusError {
  constructor(timeoutMs: number) {
    super('DEADLINE_EXCEEDED', `no answer within ${timeoutMs} ms.`);
  }
}

/** A connection broke, or could not be made: the client's, or one between tasks. The server may still be running the call. */
export class Interrupted extends StatusError {
  constructor(message: string) {
    super('UNAVAILABLE', message);
  }
}

/** The failures of a stream that gRPC reports under other codes than UNAVAILABLE and CANCELLED. */
const BROKEN_STREAM = /^(Received RST_STREAM|Write error|Failed to start HTTP|Bandwidth exhausted|No (status|message))/;

function errorOf({ code: number, details }: Grpc.ServiceError): StatusError {
  const code = STATUS_CODES[number] ?? 'UNKNOWN';
  const message = details.replace(/ *Resolution note: *$/, '');
  const isBroken = code === 'UNAVAILABLE' || code === 'CANCELLED' || BROKEN_STREAM.test(message);
  return isBroken ? new Interrupted(message) : new StatusError(code, message);
}

const cancelled = (): StatusError => new StatusError('CANCELLED', 'the call was cancelled.');

const PEERS = '@grpc/grpc-js protobufjs';

const CHANNEL_OPTIONS = {
  // The default is 4 MiB.
  'grpc.max_receive_message_length': -1,
  'grpc-node.flow_control_window': 16 << 20,
  // A shared connection would inherit the reconnection backoff of earlier failures.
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
export function grpcTransport(address: string): GrpcTransport {
  const grpc = loadPeer('connectCluster', PEERS, () => createRequire(import.meta.url)('@grpc/grpc-js') as typeof Grpc);
  // A missing package must not be reported as a task's failure.
  codecOf('Empty');
  const client = new grpc.Client(`dns:${address}`, grpc.credentials.createInsecure(), CHANNEL_OPTIONS);
  const calls = new Set<(reason: StatusError) => void>();
  let closed = false;
  const send = (path: string, bytes: Buffer, timeoutMs: number, signal?: AbortSignal): Promise<Buffer> =>
    new Promise((resolve, reject) => {
      if (closed || signal?.aborted) throw cancelled();
      const call = client.makeUnaryRequest(path, asIs, asIs, bytes, (error, reply) => {
        calls.delete(cancel);
        stopTiming();
        stopListening();
        if (error) reject(errorOf(error));
        else resolve(reply!);
      });
      const cancel = (reason: StatusError): void => {
        reject(reason);
        call.cancel();
      };
      calls.add(cancel);
      // gRPC's own deadline would go on running while this process is suspended.
      const stopTiming = setDeadline(timeoutMs, () => cancel(new Overdue(timeoutMs)));
      const stopListening = onAbort(signal, () => cancel(cancelled()));
    });
  return {
    async call(method, request, timeoutMs, signal) {
      const [service, requestType, responseType] = METHODS[method];
      const bytes = Buffer.isBuffer(request) ? request : codecOf(requestType).encode(request);
      return codecOf<never>(responseType).decode(await send(service + method, bytes, timeoutMs, signal));
    },
    close(reason = cancelled()) {
      closed = true;
      for (const cancel of calls) cancel(reason);
      client.close();
    },
  };
}
