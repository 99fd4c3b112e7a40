// The thread of a worker device: makes the device, and connects its server to the channel.
import {
  defineDevice,
  invalid,
  loadModule,
  statusOf,
  type PhysicalDevice,
  type ResolvedModule,
} from '../../sdk/index.js';
import { writeConsoleDirectly } from './console.js';
import { endThread } from './exit-gate.js';
import type { Answer, Command, Description } from './messages.js';
import { announceDeath, dataOf, isTiming, serve } from './serve.js';
import { describeDevice, DeviceServer } from './server.js';
import type { ThreadTask } from './thread.js';

export async function serveDevice(task: ThreadTask): Promise<Answer<Description>> {
  writeConsoleDirectly();
  try {
    const device = defineDevice((await loadModule(dataOf(task) as ResolvedModule)) as PhysicalDevice);
    if ((device.kind as string) === 'custom') {
      throw invalid(
        `${device.name} is a custom device, which works through the context's other devices. Register it in place, over a worker device.`,
      );
    }
    const server = new DeviceServer(device, {
      isTiming: () => isTiming(task),
      stop(why) {
        announceDeath(task, why);
        // A dispatching thread that is not waiting on the channel notices only this thread's exit.
        setImmediate(() => void endThread());
      },
    });
    serve(task, (command: Command) => server.handle(command), {
      transferOf: (answer: Answer) => (answer?.failure ? undefined : answer?.moved),
    });
    return { value: describeDevice(device) };
  } catch (thrown) {
    return { failure: { ...statusOf(thrown), id: 0, hook: 'factory', op: undefined } };
  }
}
