// The part of a `DeviceServer` that moves values on and off the device, and lends them to its peers.
import { copyOf, isThenable, show, type DeviceHost, type Eventually, type PhysicalDevice } from '../../sdk/index.js';
import { andThen } from './failures.js';
import type { Answer, Request, RequestOf } from './messages.js';
import type { CountedPayload } from './mirrors.js';
import type { TensorTable } from './tensors.js';
import { MIN_RETURNED_BYTES } from './upload-buffers.js';

/** The dispatching thread no longer counts their memory, so with more than this the next command waits for the oldest. */
const MAX_UPLOADS = 8;

/** An independent `copyIn` whose payload is not yet in the table. */
interface Upload {
  hasEnded: boolean;
  isReleased: boolean;
  store(): Eventually<unknown>;
}

export class Copies {
  /** By id, an entry for each loan of it that is out. The id itself may be released meanwhile. */
  readonly #lent = new Map<number, CountedPayload[]>();
  readonly #uploads = new Map<number, Upload>();
  readonly #underWay = new Set<Promise<unknown>>();

  /** @param notify Sends the answer to an independent read. */
  constructor(
    readonly device: PhysicalDevice,
    readonly host: DeviceHost,
    readonly tensors: TensorTable,
    readonly notify: (read: number, answer: Answer) => void,
  ) {}

  get areUnderWay(): boolean {
    return this.#underWay.size > 0;
  }

  get hasUploads(): boolean {
    return this.#uploads.size > 0;
  }

  release(id: number): void {
    const upload = this.hasUploads ? this.#uploads.get(id) : undefined;
    if (upload) upload.isReleased = true;
    else this.tensors.release(id);
  }

  /**
   * Puts in the table the uploads that have ended, and those that `request` needs. That happens only between commands,
   * since a failed upload may move other tensors off the device to make room.
   */
  async storeUploads(request: Request): Promise<void> {
    for (const [id, upload] of this.#uploads) {
      if (!upload.hasEnded && !needs(request, id) && this.#uploads.size <= MAX_UPLOADS) continue;
      await upload.store();
      this.#uploads.delete(id);
      if (upload.isReleased) this.tensors.release(id);
    }
  }

  async finish(): Promise<void> {
    await Promise.all(this.#underWay);
  }

  copyIn([, id, tensor]: RequestOf<'copyIn'>): Eventually<Answer> {
    const { device, tensors } = this;
    const start = (): Eventually<unknown> => device.copyIn(tensor, this.host);
    const first = device.independentCopies ? callNow(start) : undefined;
    let tries = 0;
    const copy = (): Eventually<unknown[]> =>
      andThen(first && tries++ === 0 ? first.result() : start(), (payload) => [payload]);
    const store = (): Eventually<boolean> =>
      andThen(tensors.produce('copyIn', '', id, 1, [], copy), (isMade) => {
        if (tensor.mirror && isMade) tensors.mirrors.add(tensors.get(id)!, tensor);
        return isMade;
      });
    if (first?.ended) {
      const upload = { hasEnded: false, isReleased: false, store };
      this.#uploads.set(id, upload);
      return this.#track(first.ended.then(() => (upload.hasEnded = true)));
    }
    return andThen(store(), (isMade) => {
      const { buffer, byteLength } = tensor.data as Uint8Array<ArrayBuffer>;
      const goesBack = isMade && device.separateMemory && byteLength >= MIN_RETURNED_BYTES;
      return goesBack ? { value: undefined, moved: [buffer] } : undefined;
    });
  }

  copyOut(request: RequestOf<'copyOut'>): Eventually<Answer> {
    const [, id, , , read] = request;
    const answer = this.#read(request);
    if (!read) return answer;
    if (!isThenable(answer)) return void this.notify(read, answer);
    // Until the copy ends, this keeps the payload from being released, evicted or donated.
    const entry = this.tensors.get(id)!;
    entry.refs++;
    return this.#track(
      Promise.resolve(answer).then((given) => {
        this.notify(read, given);
        this.tensors.drop(entry);
      }),
    );
  }

  lend(id: number): Eventually<Answer> {
    const entry = this.tensors.get(id)!;
    const { failure } = entry.outcome;
    if (failure) return { failure };
    const lend = (): unknown => this.tensors.mirrors.withRoom([entry], () => this.device.loans!.lend(entry.payload));
    return andThen(this.tensors.failures.answer('lend', undefined, lend), (answer) => {
      if (answer?.failure) return answer;
      entry.refs++;
      this.#lent.set(id, [...(this.#lent.get(id) ?? []), entry]);
      return answer;
    });
  }

  borrow([, id, loan, spec]: RequestOf<'borrow'>): Eventually<Answer> {
    let receipt: unknown;
    const borrow = (): Eventually<unknown[]> =>
      andThen(this.device.loans!.borrow(loan, spec), (made) => ((receipt = made.receipt), [made.payload]));
    return andThen(this.tensors.produce('borrow', '', id, 1, [], borrow), () => ({ value: receipt }));
  }

  reclaim(id: number, receipt: unknown): Eventually<Answer> {
    const loans = this.#lent.get(id)!;
    const entry = loans.pop()!;
    if (loans.length === 0) this.#lent.delete(id);
    return andThen(
      this.tensors.failures.answer('reclaim', undefined, () => this.device.loans!.reclaim(receipt)),
      (answer) => (this.tensors.drop(entry), answer),
    );
  }

  #read([, id, dtype, shape]: RequestOf<'copyOut'>): Eventually<Answer> {
    const { device } = this;
    // A view is copied, since otherwise the whole buffer that it points into would be sent.
    const read = (payload: unknown): unknown => andThen(device.copyOut(payload, { dtype, shape }, this.host), compact);
    return andThen(
      this.tensors.withPayload('copyOut', id, read, ({ data }) => copyOf(dtype, data)),
      (answer) => {
        const data = answer?.failure ? undefined : (answer?.value as Uint8Array<ArrayBuffer> | undefined);
        const moves = device.separateMemory && data && data.byteLength >= MIN_RETURNED_BYTES;
        return moves ? { value: data, moved: [data.buffer] } : answer;
      },
    );
  }

  #track(copy: Promise<unknown>): undefined {
    this.#underWay.add(copy);
    void copy.then(() => this.#underWay.delete(copy));
  }
}

function needs(request: Request, id: number): boolean {
  const [kind] = request;
  if (kind === 'run') return request[2].includes(id);
  if (kind === 'copyOut' || kind === 'ready' || kind === 'summary' || kind === 'lend') return request[1] === id;
  return kind === 'sync' || kind === 'dispose';
}

/** `result` returns or throws what the call did. `ended` is set if that was a promise, and never rejects. */
function callNow<T>(call: () => Eventually<T>): { result(): Eventually<T>; readonly ended?: Promise<unknown> } {
  try {
    const value = call();
    if (!isThenable(value)) return { result: () => value };
    const promise = Promise.resolve(value);
    return { result: () => promise, ended: promise.catch(() => undefined) };
  } catch (thrown) {
    return {
      result() {
        throw thrown;
      },
    };
  }
}

/** What the dispatching thread can check: an array that owns its memory, or else a description. */
function compact(data: unknown): unknown {
  if (Array.isArray(data) && data.every((item) => typeof item === 'string')) return data;
  if (!ArrayBuffer.isView(data) || data instanceof DataView) return show(data);
  const isWhole = data.buffer instanceof ArrayBuffer && data.byteLength === data.buffer.byteLength;
  return isWhole ? data : (Uint8Array.prototype.slice as (this: unknown) => unknown).call(data);
}
