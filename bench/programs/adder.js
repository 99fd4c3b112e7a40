// One addition, as a device for a worker and as a piscina task.
import { defineDevice } from 'tensoryard/sdk';

export const task = ([a, b]) => a.map((value, i) => value + b[i]);

export default () =>
  defineDevice({
    name: 'ADDER:0',
    copyIn: ({ data }) => data.slice(),
    copyOut: (payload) => payload.slice(),
    kernels: { AddV2: { dtypes: ['float32'], run: ({ inputs: [a, b] }) => [task([a.payload, b.payload])] } },
  });
