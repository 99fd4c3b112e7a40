// The plugin: what `ctx.use(plugin)` adds to a context.
import { definePlugin, type Plugin } from 'tensoryard/plugin';
import createDevice from './device.js';

export { createDevice };

const plugin: Plugin = definePlugin({
  name: '__NAME__',
  // The version that it is written for, so that an SDK with another contract refuses it.
  apiVersion: __API_VERSION__,
  async setup(host) {
    await host.registerDevice(createDevice());
  },
});

export default plugin;
