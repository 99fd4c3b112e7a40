// A TCP relay on loopback, in front of one server, that breaks its connections on request.
import { once } from 'node:events';
import { connect, createServer, type AddressInfo, type Socket } from 'node:net';
import { onTestFinished } from 'vitest';

/** When a reset comes, in the life of a chunk of data: instead of it, or some milliseconds after it has been passed on. */
export type Moment = 'instead' | number;

/** Usually enough for a small call. If not, the reset finds the server at work, which is as good a test. */
const REPLY_MS = 100;

export class Relay {
  address = '';
  resets = 0;
  /** New connections are reset at once. */
  isDown = false;
  /** Sees each chunk. It may ask for a reset of all connections. */
  onChunk: ((chunk: Buffer, isRequest: boolean) => Moment | undefined) | undefined;
  readonly #sockets = new Set<Socket>();
  readonly #silenced = new WeakSet<Socket>();

  /** It closes when the test ends, after whatever was opened later. */
  static async open(target: string): Promise<Relay> {
    const relay = new Relay();
    const port = Number(target.split(':')[1]);
    const listener = createServer({ noDelay: true }, (client) => relay.#join(client, port)).listen(0, '127.0.0.1');
    await once(listener, 'listening');
    relay.address = `127.0.0.1:${(listener.address() as AddressInfo).port}`;
    onTestFinished(() => {
      listener.close();
      relay.reset();
    });
    return relay;
  }

  reset(): void {
    this.resets++;
    for (const socket of this.#sockets) socket.resetAndDestroy();
    this.#sockets.clear();
  }

  /** One reset, at the next request that holds `text`. */
  resetAt(text: string, moment: Moment): void {
    this.onChunk = (chunk, isRequest) => {
      if (!isRequest || !chunk.includes(text)) return undefined;
      this.onChunk = undefined;
      return moment;
    };
  }

  /** The next request that holds `text` is passed on, and its connection is reset before any of the reply is. */
  dropReplyTo(text: string): void {
    this.onChunk = (chunk, isRequest) => {
      if (!isRequest || !chunk.includes(text)) return undefined;
      this.onChunk = undefined;
      this.silence();
      return REPLY_MS;
    };
  }

  /** The connections that are open now stay so, and pass nothing on. */
  silence(): void {
    for (const socket of this.#sockets) this.#silenced.add(socket);
  }

  #join(client: Socket, port: number): void {
    if (this.isDown) return void client.on('error', () => undefined).resetAndDestroy();
    const server = connect({ port, host: '127.0.0.1', noDelay: true });
    for (const [from, to] of [
      [client, server],
      [server, client],
    ]) {
      this.#sockets.add(from);
      from.on('error', () => undefined);
      from.on('close', () => {
        this.#sockets.delete(from);
        to.destroy();
      });
      from.on('data', (chunk) => {
        if (this.#silenced.has(from)) return;
        const moment = this.onChunk?.(chunk, from === client);
        if (moment === 'instead') return this.reset();
        to.write(chunk);
        if (moment !== undefined) setTimeout(() => this.reset(), moment);
      });
    }
  }
}
