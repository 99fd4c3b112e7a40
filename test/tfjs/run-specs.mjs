// Runs tfjs-core's own specs, from its installed package, on a context. Prints their results as JSON.
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';
import { runInThisContext } from 'node:vm';
import { build } from 'esbuild';
import { createContext } from 'tensoryard';
import { registerTfjsBackend } from 'tensoryard/plugins/tfjs';

const require = createRequire(import.meta.url);
const CORE = '@tensorflow/tfjs-core';
/** These files need a network or a browser, and use no backend's kernels. */
const LEFT_OUT = /^(io\/|platforms\/|util_test|ops\/from_pixels_test)/;

const list = readFileSync(join(dirname(require.resolve(CORE)), 'tests.js'), 'utf8');
const files = [...list.matchAll(/^import ['"]\.\/(.*)['"];$/gm)].map(([, file]) => file);
// The specs are ES modules that Node cannot load as they are. They are required late, once the backend is there.
const contents = `
  import '${CORE}/dist/public/chained_ops/register_all_chained_ops';
  import '${CORE}/dist/register_all_gradients';
  import '@tensorflow/tfjs-backend-cpu';
  export * as tf from '${CORE}';
  export { setTestEnvs } from '${CORE}/dist/jasmine_util';
  export function declareSpecs() {
    ${files.flatMap((file) => (LEFT_OUT.test(file) ? [] : `require('${CORE}/dist/${file}');`)).join('\n')}
  }`;
const { outputFiles } = await build({
  stdin: { contents, resolveDir: import.meta.dirname },
  bundle: true,
  write: false,
  platform: 'node',
  format: 'cjs',
  mainFields: ['module', 'main'],
  ignoreAnnotations: true,
  keepNames: true,
  external: ['jasmine-core', 'node-fetch'],
  logLevel: 'error',
});

globalThis.fetch = () => Promise.reject(new Error('The specs may not use the network.'));
const jasmineCore = require('jasmine-core');
const jasmine = jasmineCore.boot(jasmineCore);
const bundle = { exports: {} };
runInThisContext(`(module, exports, require) => {${outputFiles[0].text}\n}`)(bundle, bundle.exports, require);
const { tf, setTestEnvs, declareSpecs } = bundle.exports;

const ctx = await createContext();
const bridge = await registerTfjsBackend(tf, ctx);
setTestEnvs([{ name: bridge.name, backendName: bridge.name, flags: {}, isDataSync: true }]);
declareSpecs();

const results = { passed: 0, pending: 0, failed: {} };
function note({ fullName = 'the run', status, failedExpectations: [failure] }, isSpec) {
  if (failure) results.failed[fullName.replace(` ${bridge.name} {}`, '')] = failure.message;
  else if (isSpec) results[status === 'passed' ? 'passed' : 'pending']++;
}
const env = jasmine.getEnv();
env.configure({ random: false });
env.addReporter({
  specDone: (spec) => note(spec, true),
  suiteDone: (suite) => note(suite),
  jasmineDone: (run) => note(run),
});
await env.execute();

console.log(`\n${JSON.stringify({ ...results, ...bridge.report(), tensorsLeft: ctx.memory().tensors })}`);
await ctx.close();
