// The thread of a cluster's client. No command waits for a server, so one slow task holds up no other.
import { statusOf } from '../../sdk/index.js';
import { dataOf, isTiming, serve, type Server, type ThreadTask } from '../worker/index.js';
import { queueCollective } from './client/collective.js';
import { restore } from './client/eviction.js';
import {
  barrier,
  defineFunction,
  forgetFunction,
  formOf,
  hasKernel,
  run,
  runByName,
  viewOf,
  type Form,
} from './client/ops.js';
import type { DeviceQueue } from './client/queue.js';
import { encodeHead } from './client/request.js';
import { Session } from './client/session.js';
import type { QueueItem, Value } from './client/queue-item.js';
import { copy, download, upload } from './client/transfers.js';
import type { Command, Failure, Notice, Request, Question, Settings, Started } from './messages.js';

class Client {
  readonly #values = new Map<number, Value>();
  /** The last call in each slot. */
  readonly #calls: { readonly queue: DeviceQueue; readonly form: Form }[] = [];
  readonly #functions = new Map<string, Form>();
  readonly #server: Server;

  constructor(
    readonly task: ThreadTask,
    readonly session: Session,
  ) {
    session.listener = this.#server = serve(task, this.#handle, { hasSockets: true });
  }

  readonly #handle = ([released, request]: Command): unknown => {
    for (const id of released) {
      const value = this.#values.get(id)!;
      value.mayEvict = false;
      value.release();
      this.#values.delete(id);
    }
    return this.#carryOut(request);
  };

  /** For an input of work on a server, so an evicted value is sent back first. A host input has no value. */
  readonly #valueOf = (id: number): Value => {
    const value = this.#values.get(id);
    if (!value?.evicted || value.outcome.isPending) return value!;
    const restored = restore(value);
    this.#values.set(id, restored);
    return restored;
  };

  readonly #prepare = (item: QueueItem): void => void (item.isTimed = isTiming(this.task));

  #keep(first: number, values: readonly Value[]): void {
    for (let i = 0; i < values.length; i++) this.#values.set(first + i, values[i]);
  }

  #carryOut(request: Request): unknown {
    const { queues } = this.session;
    switch (request[0]) {
      case 'run': {
        const [, slot, inputs, first, call] = request;
        if (call) {
          const queue = queues[call[0]];
          this.#calls[slot] = { queue, form: formOf(queue, call[1], this.#calls[slot]?.form) };
        }
        const { queue, form } = this.#calls[slot];
        return this.#keep(first, run(queue, form, inputs.map(this.#valueOf), this.#prepare).outputs);
      }
      case 'upload':
        return this.#keep(request[2], [
          Object.assign(upload(queues[request[1]], request[3]), { mayEvict: request[4] }),
        ]);
      case 'copy':
        return this.#keep(request[2], [copy(queues[request[1]], this.#valueOf(request[3]))]);
      case 'alias':
        this.#valueOf(request[2]).refs++;
        return this.#keep(request[1], [this.#valueOf(request[2])]);
      case 'collective': {
        const [, devices, ids, first, shape, collective] = request;
        const members = devices.map((device) => queues[device]);
        // An all-gather joins along the first axis, which a scalar lacks.
        const view = collective.kind === 'allGather' && shape.length === 0 ? [1] : shape;
        const pieces = ids.map((id) => viewOf(this.#valueOf(id), view));
        this.#keep(first, queueCollective(members, pieces, collective, isTiming(this.task)));
        return pieces.forEach((piece) => piece.release());
      }
      case 'define': {
        const [, device, definition, packed, weight] = request;
        const { name } = definition.signature!;
        this.#functions.set(name, {
          ...formOf(queues[device], packed),
          head: encodeHead(name, {}, queues[device].name),
          weight,
        });
        return defineFunction(queues[device], name, definition);
      }
      case 'call': {
        const [, device, name, inputs, first] = request;
        return this.#keep(
          first,
          run(queues[device], this.#functions.get(name)!, inputs.map(this.#valueOf), this.#prepare).outputs,
        );
      }
      case 'forget':
        this.#functions.delete(request[2]);
        return forgetFunction(queues[request[1]], request[2]);
      case 'mayEvict':
        return request[1].forEach((id) => (this.#values.get(id)!.mayEvict = true));
      case 'timeout':
        return void (queues[request[1]].task.timeoutMs = request[2]);
      case 'ask':
        return void this.#reply(request[1], request[2]);
      case 'release':
      case 'ping':
        return;
      case 'close':
        return this.session.close();
    }
  }

  async #reply(question: number, asked: Question): Promise<void> {
    try {
      const value = await this.#answer(asked);
      const moved = ArrayBuffer.isView(value) ? [value.buffer as ArrayBuffer] : [];
      this.#server.notify(['answer', question, value] satisfies Notice, moved);
    } catch (thrown) {
      const failure: Pick<Failure, 'code' | 'message'> =
        thrown instanceof Error ? statusOf(thrown) : (thrown as Failure);
      this.#server.notify(['refusal', question, failure] satisfies Notice);
    }
  }

  #answer(question: Question): Promise<unknown> {
    const { session } = this;
    switch (question[0]) {
      case 'download':
        return download(this.#values.get(question[1])!, question[2]);
      case 'sync':
        return barrier(session.queues[question[1]]);
      case 'hasKernel':
        return hasKernel(session.queues[question[1]], question[2]);
      case 'runByName': {
        const [, device, inputs, first, packed] = question;
        const queue = session.queues[device];
        const [outputs, shapes] = runByName(queue, formOf(queue, packed), inputs.map(this.#valueOf));
        this.#keep(first, outputs);
        return shapes;
      }
      case 'reconnect':
        return session.reconnect(question[1]);
      case 'coordinate':
        return session.coordinate();
    }
  }
}

export async function connect(task: ThreadTask): Promise<Started> {
  try {
    const { session } = new Client(task, await Session.open(dataOf(task) as Settings));
    return { devices: session.devices, figures: session.figures };
  } catch (error) {
    return { refusal: statusOf(error) };
  }
}
