// What passes between the relay and the child process, around the commands and replies of the proxy protocol.
import type { Reply } from '../../../kit/index.js';
import type { ResolvedModule } from '../../../sdk/index.js';
import type { Answer, Command, Description, ReadNotice } from '../messages.js';

/** The child's descriptors. Its standard ones are the program's, so nothing that a driver prints comes near these. */
export const Descriptor = {
  COMMANDS: 3,
  /** Apart from the commands, so that it stays a blocking one: what the child has written survives its crash. */
  REPLIES: 4,
  /** Nothing is written to it. It closes when the program ends, in whatever way. */
  LIFELINE: 5,
  /** A file that holds the ticket of the command under way, for the error that names it. Writing it wakes nobody. */
  PROGRESS: 6,
} as const;

/** What the relay needs to start the child. */
export interface Launch {
  readonly source: ResolvedModule;
  readonly script: string;
  readonly execArgv: readonly string[];
  readonly env: NodeJS.ProcessEnv;
}

export type ToChild =
  Command | { readonly source: ResolvedModule; readonly hasProgressFile: boolean } | { readonly isTiming: boolean };

export type FromChild =
  | { readonly started: Answer<Description> }
  | { readonly done: number; readonly reply?: Reply }
  | { readonly notice: ReadNotice }
  | { readonly death: string };

/** Outside Windows the child leads a process group, so the programs that its driver starts end with it. */
export const HAS_GROUP = process.platform !== 'win32';
