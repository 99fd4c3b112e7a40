// A small device whose Abs goes wrong in the way that its options or `onAbs` say.
import { spawn } from 'node:child_process';
import { pbkdf2Sync } from 'node:crypto';
import { writeSync } from 'node:fs';
import { createRequire } from 'node:module';
import { setTimeout as sleep } from 'node:timers/promises';
import { defineDevice } from 'tensoryard/plugin';

const FAULTS = {
  segfaults: () =>
    createRequire(import.meta.url)('koffi')
      .load(null)
      .func('size_t strlen(uintptr_t)')(8),
  aborts: () => process.kill(process.pid, 'SIGABRT'),
  exits: () => process.exit(3),
  throwsLater: () => new Promise(() => setTimeout(() => JSON.parse('{'))),
  reportsLoss: (host) => void host.lost('unplugged'),
  garbles: () => writeSync(4, 'not a frame at all'),
  spins() {
    for (;;);
  },
  blocksNatively: () => pbkdf2Sync('', '', 2 ** 31 - 1, 64, 'sha512'),
  neverSettles: () => new Promise(() => {}),
};

export default ({ onAbs, isAsync, announces } = {}) => {
  let live = 0;
  const keep = (data) => (live++, data);
  const map = (f) => ({
    run({ inputs: [a, b] }) {
      const result = [keep(a.payload.map((value, i) => f(value, b?.payload[i % b.payload.length])))];
      return isAsync ? sleep(1, result) : result;
    },
  });
  return defineDevice({
    name: 'DRIVER:0',
    copyIn: ({ data }) => keep(data),
    copyOut: (payload) => payload,
    release: () => void live--,
    kernels: {
      Neg: map((a) => -a),
      AddV2: map((a, b) => a + b),
      Abs: {
        async run({ inputs: [x] }, host) {
          if (announces) console.log('stuck');
          await FAULTS[onAbs](host);
          return [x.payload];
        },
      },
    },
    methods: () => ({
      pid: () => process.pid,
      live: () => live,
      env: (name) => process.env[name],
      echo: (value) => value,
      shared: () => new SharedArrayBuffer(4),
      startHelper: () => spawn('sleep', ['600'], { stdio: 'ignore' }).pid,
      print(text) {
        console.log(text);
        writeSync(2, text);
      },
    }),
  });
};
