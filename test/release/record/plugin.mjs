// A plugin that is bundled with the release's SDK, so that it meets every later host with the old one inside it.
import { mul } from 'tensoryard/ops';
import { API_VERSION, attr, defineDevice, defineOp, definePlugin, StatusError, wrapDevice } from 'tensoryard/sdk';

const cube = defineOp({
  name: 'AcmeCube',
  inputs: [{ name: 'x', type: 'T' }],
  attrs: { T: attr.type(['float32']) },
  infer: ({ inputs }) => [inputs[0]],
  reference: ({ inputs }) => [inputs[0].data.map((x) => x ** 3)],
  gradient: ({ inputs: [x] }, [dy]) => [() => mul(dy, mul(mul(x, x), 3))],
});

export const createDevice = (name = 'ACME:0', kernels = {}) =>
  defineDevice({
    name,
    dtypes: ['float32'],
    copyIn: ({ data }) => data,
    copyOut: (data) => data,
    kernels: { Neg: { dtypes: ['float32'], run: ({ inputs: [x] }) => [x.payload.map((v) => -v)] }, ...kernels },
  });

function fail() {
  throw new StatusError('DATA_LOSS', 'a bit flipped');
}

/** The ops that have passed through WATCH:0. */
export const watched = [];

function execute(op, next) {
  watched.push(op.name);
  return next(op);
}

export default definePlugin({
  name: 'acme',
  apiVersion: API_VERSION,
  async setup(host) {
    await host.registerOp(cube);
    await host.registerDevice(createDevice());
    await host.registerDevice(createDevice('FAULTY:0', { Neg: { run: fail } }));
    await host.registerDevice(wrapDevice({ name: 'WATCH:0', over: 'ACME:0', execute }));
  },
});
