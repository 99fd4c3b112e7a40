// What a CPU device's threads run: one leads, taking commands from the channel, and the others help it.
import { dataOf, isTiming, serve, type ThreadTask } from '../worker/index.js';
import { packWhole } from './kernels/product.js';
import type { WorkQueueMemory } from './work-queue.js';
import type { Command } from './commands.js';
import { Leader } from './leader.js';
import { Machine } from './machine.js';
import { Peers } from './peers.js';
import { PluginCode } from './plugin-code.js';
import { Scheduler } from './scheduler.js';
import { machineCodeLoader } from './x86/index.js';
import type { MachineCodeSetting } from './x86/setting.js';

export interface ThreadData {
  readonly device: string;
  readonly memory: WebAssembly.Memory;
  readonly index: number;
  readonly scratch: number;
  readonly workQueue: WorkQueueMemory;
  readonly machineCode: MachineCodeSetting | undefined;
}

function join({ memory, scratch, workQueue, index, machineCode }: ThreadData): Scheduler {
  const machine = new Machine(memory, scratch);
  if (machineCode) machine.loadMachineCode = machineCodeLoader(machine, machineCode);
  return new Scheduler(machine, workQueue, index);
}

export function lead(task: ThreadTask): void {
  const data = dataOf(task) as ThreadData;
  const scheduler = join(data);
  const leader = new Leader(scheduler, () => isTiming(task));
  const peers = new Peers(scheduler.machine);
  const plugins = new PluginCode(scheduler.machine, data.device);
  serve(task, (command: Command) => {
    switch (command[0]) {
      case 'run':
        return leader.run(command);
      case 'threaded':
        return leader.runThreaded(command);
      case 'program':
        return leader.runProgram(command);
      case 'define':
        return leader.define(command);
      case 'forget':
        return leader.forget(command[1]);
      case 'pack':
        scheduler.machine.bufferTo(command[1]);
        return packWhole(scheduler.machine, command[2], command[3], command[4]);
      case 'copy':
        return peers.copy(command);
      case 'reduce':
        return peers.reduce(command);
      case 'peer':
        return peers.add(command);
      case 'forgetPeer':
        return peers.forget(command[1]);
      case 'load':
        return plugins.load(command);
      case 'op':
      case 'kernel':
        return plugins.run(command);
      case 'clear':
        return plugins.states.clear();
    }
  });
}

export function help(task: ThreadTask): void {
  const scheduler = join(task.data as ThreadData);
  setImmediate(() => void scheduler.help());
}
