// The plugin: what `ctx.use(createPlugin())` adds to a context. A settings file can name this package, and give it options.
import { definePlugin, type Plugin } from 'tensoryard/plugin';
import createDevice, { type DeviceOptions } from './device.js';

export { createDevice, type DeviceOptions };

export default function createPlugin(options: DeviceOptions = {}): Plugin {
  return definePlugin({
    name: '__NAME__',
    // The version that it is written for, so that an SDK with another contract refuses it.
    apiVersion: __API_VERSION__,
    async setup(host) {
      await host.registerDevice(createDevice(options));
    },
  });
}
