// Whether a context's CPU devices use machine code, and what all the threads of the process share of it.
import { isMainThread } from 'node:worker_threads';
import { StatusError, statusOf, type Context, type DeviceHost } from '../../../sdk/index.js';
import { MAX_ROUTINES } from './linker.js';
import { findInstructions, type InstructionSet } from './system.js';

export type MachineCodeStatus =
  { readonly instructions: InstructionSet } | { readonly instructions: undefined; readonly reason: string };

export interface MachineCodeSetting {
  readonly allowsWide: boolean;
  /** The address of each routine that a thread has emitted, by its id. So ended threads leave no code behind but this. */
  readonly routines: BigInt64Array;
  /** What the first thread to ask found. The others must follow it, since they share steps and packed weights. */
  readonly verdict: Int32Array;
}

const VARIABLE = 'TENSORYARD_MACHINE_CODE';

/** A context is `settled` once one of its devices has started a thread without machine code. */
const contexts = new WeakMap<Context, 'on' | 'settled'>();
let shared: MachineCodeSetting | undefined;
let found: MachineCodeStatus | undefined;

/** What rules machine code out before anything is loaded. */
function obstacle(): string | undefined {
  const { platform, arch, env } = process;
  const given = env[VARIABLE] ?? '';
  if (!['', 'off', 'avx2'].includes(given))
    throw new StatusError('INVALID_ARGUMENT', `${VARIABLE} is '${given}'. Give 'off' or 'avx2', or unset it.`);
  if (given === 'off') return `${VARIABLE} is off.`;
  return platform === 'linux' && arch === 'x64' ? undefined : 'Machine code is only for Linux on x86-64.';
}

// Nothing can hold back `terminate()` on a program's own worker, which ends the threads that the worker started too.
const IN_WORKER =
  'A worker thread uses no machine code, since terminating it while koffi loads would abort the process.';

/** Has the context's CPU devices use machine code wherever it can run, unless one of them has started its threads. */
export function enableMachineCode(context: Context): boolean {
  if (obstacle() === undefined && !contexts.has(context)) contexts.set(context, 'on');
  return contexts.get(context) === 'on';
}

/** For a thread that is about to start. */
export function machineCodeSettingOf(host: DeviceHost): MachineCodeSetting | undefined {
  let context: Context;
  try {
    context = host.context;
  } catch {
    // The device runs under `workerDevice` or `processDevice`, apart from its context.
    return undefined;
  }
  if (contexts.get(context) !== 'on' || !isMainThread) return void contexts.set(context, 'settled');
  return (shared ??= {
    allowsWide: process.env[VARIABLE] !== 'avx2',
    routines: new BigInt64Array(new SharedArrayBuffer(8 * MAX_ROUTINES)),
    verdict: new Int32Array(new SharedArrayBuffer(4)),
  });
}

/** Loads koffi and runs some code, to be sure. */
export function probeMachineCode(): MachineCodeStatus {
  const reason = obstacle() ?? (isMainThread ? undefined : IN_WORKER);
  if (reason !== undefined) return { instructions: undefined, reason };
  try {
    found ??= { instructions: findInstructions() };
  } catch (error) {
    found = { instructions: undefined, reason: statusOf(error).message };
  }
  return found.instructions && process.env[VARIABLE] === 'avx2' ? { instructions: 'AVX2' } : found;
}
