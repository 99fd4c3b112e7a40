// The thread of a worker device: makes the device, and connects its server to the channel.
import { type ResolvedModule } from '../../sdk/index.js';
import { writeConsoleDirectly } from './console.js';
import { endThread } from './exit-gate.js';
import { loadDevice } from './load.js';
import type { Answer, Command, Description } from './messages.js';
import { announceDeath, dataOf, isTiming, serve } from './serve.js';
import { DeviceServer } from './server.js';
import type { ThreadTask } from './thread.js';

export async function serveDevice(task: ThreadTask): Promise<Answer<Description>> {
  writeConsoleDirectly();
  return loadDevice(dataOf(task) as ResolvedModule, (device) => {
    const server: DeviceServer = new DeviceServer(device, {
      isTiming: () => isTiming(task),
      notify: (notice, moved) => channel.notify(notice, moved),
      stop(why) {
        announceDeath(task, why);
        // A dispatching thread that is not waiting on the channel notices only this thread's exit.
        setImmediate(() => void endThread());
      },
    });
    const channel = serve(task, (command: Command) => server.handle(command), {
      isBusy: () => server.isBusy,
      transferOf: (answer: Answer) => (answer?.failure ? undefined : answer?.moved),
    });
  });
}
