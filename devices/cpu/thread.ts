// What a CPU device's threads run: one leads, taking commands from the channel, and the others help it.
import { StatusError } from '../../sdk/index.js';
import { dataOf, serve, waitForTicket, type ThreadTask } from '../worker/index.js';
import type { Command, CopyCommand } from './commands.js';
import { Machine } from './machine.js';
import { TeamMember } from './team.js';

export interface ThreadData {
  readonly memory: WebAssembly.Memory;
  readonly scratch: number;
  readonly board: SharedArrayBuffer;
  readonly threads: number;
}

interface Peer {
  readonly machine: Machine;
  readonly signals: Int32Array | undefined;
}

function join({ memory, scratch, board, threads }: ThreadData): TeamMember {
  return new TeamMember(new Machine(memory, scratch), board, threads);
}

export function lead(task: ThreadTask): void {
  const member = join(dataOf(task) as ThreadData);
  const peers = new Map<number, Peer>();
  serve(task, (command: Command) => {
    if (command[0] === 'run') member.lead(command);
    else if (command[0] === 'copy') copy(command, peers.get(command[1])!, member.machine);
    else peers.set(command[1], { machine: new Machine(command[2], 0), signals: command[3] });
  });
}

export function help(task: ThreadTask): void {
  const member = join(task.data as ThreadData);
  setImmediate(() => member.help());
}

function copy([, , ticket, from, to, bytes]: CopyCommand, peer: Peer, machine: Machine): void {
  if (peer.signals && !waitForTicket(peer.signals, ticket))
    throw new StatusError('UNAVAILABLE', 'the device that it copies from is lost.');
  (machine.view('uint8', to, bytes) as Uint8Array).set(peer.machine.view('uint8', from, bytes) as Uint8Array);
}
