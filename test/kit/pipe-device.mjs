// A stranger's driver for a device in a child process, built on the kit's proxy. The two exchange lines of JSON.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { defineDevice } from 'tensoryard';
import { CallMemo, DeviceProxy } from 'tensoryard/kit';

export const OPS = ['AddV2', 'FloorDiv', 'Neg'];

class PipeTransport {
  failure = undefined;
  done = 0;
  child = spawn(process.execPath, [fileURLToPath(new URL('pipe-child.mjs', import.meta.url))], {
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  #closed = once(this.child, 'close');
  #waiting = [];
  #isFinishing = false;

  constructor(host) {
    // A broken pipe is reported when the child closes.
    this.child.stdin.on('error', () => {});
    createInterface(this.child.stdout).on('line', (line) => this.#reply({ value: JSON.parse(line) }));
    this.child.on('close', () => {
      if (this.#isFinishing) return;
      this.failure = host.lost('its process ended.');
      while (this.#waiting.length > 0) this.#reply({ error: this.failure });
    });
  }

  send(command, options) {
    if (this.failure) throw this.failure;
    this.child.stdin.write(`${JSON.stringify(command)}\n`);
    return this.done + this.#waiting.push(options?.onDone);
  }

  async finish(command) {
    let reply;
    this.#isFinishing = true;
    this.send(command, { onDone: (given) => (reply = given) });
    await this.#closed;
    return reply;
  }

  #reply(reply) {
    const ticket = ++this.done;
    this.#waiting.shift()?.({ ticket, ...reply });
  }
}

export default function pipeDevice() {
  let transport, proxy, calls;

  async function ask(request, host) {
    const reply = await new Promise((onDone) => proxy.send(request, { onDone }));
    if (reply.error) throw transport.failure;
    if (reply.value.failure) throw proxy.errorFor(reply.value.failure, host, 'execute');
    return reply.value.value;
  }

  const kernel = {
    supports: ({ inputs }) => inputs.every(({ shape }) => String(shape) === String(inputs[0].shape)),
    run: (op) => calls.run(op),
  };
  return defineDevice({
    name: 'PIPE:0',
    dtypes: ['int32'],
    open(host) {
      const onDone = ({ value }) => {
        if (value?.failure) host.fail(value.failure.op, proxy.errorFor(value.failure, host, 'execute'));
      };
      transport = new PipeTransport(host);
      proxy = new DeviceProxy(transport);
      calls = new CallMemo(proxy, { describe: (op) => op.name, optionsFor: () => ({ onDone }) });
    },
    copyIn({ data }) {
      const id = proxy.newIds(1);
      proxy.send(['upload', id, [...data]]);
      return id;
    },
    copyOut: async (id, _, host) => Int32Array.from(await ask(['download', id], host)),
    kernels: Object.fromEntries(OPS.map((op) => [op, kernel])),
    ready: async (id, host) => void (await ask(['download', id], host)),
    sync: (host) => ask(['sync'], host),
    release: (id) => proxy.release(id),
    methods: (host) => ({
      counts: () => ask(['counts'], host),
      child: () => transport.child,
      isBusy: () => proxy.hasWorkLeft(),
    }),
    async dispose() {
      if (transport && !transport.failure) await proxy.finish(['exit']);
    },
  });
}
