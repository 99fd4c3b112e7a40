// Checks a plugin's members.
import { checkNameLength } from '../base/limits.js';
import { checkMembers, isObject, option } from '../base/options.js';
import { invalid, printable, show } from '../base/status.js';
import { API_VERSION, type Plugin } from '../contract/plugin.js';

const MEMBERS = {
  name: option.required(option.string),
  apiVersion: option.required(
    option.rule(`the number ${API_VERSION}, which the SDK exports as API_VERSION`, (v) => typeof v === 'number'),
  ),
  setup: option.required(option.function),
};

export function checkPlugin(plugin: unknown): asserts plugin is Plugin {
  if (!isObject(plugin)) {
    throw invalid(
      `${show(plugin)} is not a plugin. ${typeof plugin === 'function' ? 'Call the factory first.' : 'Make one with definePlugin.'}`,
    );
  }
  if ('copyIn' in plugin && !('setup' in plugin))
    throw invalid(`${show(plugin.name)} is a device, not a plugin. Add it with ctx.register.`);
  if (typeof plugin.name === 'string') checkNameLength("A plugin's name", plugin.name);
  checkMembers(typeof plugin.name === 'string' ? `Plugin ${printable(plugin.name)}` : 'A plugin', plugin, MEMBERS);
}

/** Checks a plugin. It may have further members of its own. */
export function definePlugin<P extends Plugin>(plugin: P & Plugin): P {
  checkPlugin(plugin);
  return plugin;
}
