#!/usr/bin/env node
// The `tensoryard` command: its arguments, its errors and its exit status.
import { EXIT_MISTAKE } from './output.js';
import { Command, CommanderError, InvalidArgumentError, Option } from 'commander';
import { printableLines, StatusError } from '../index.js';
import { check, type CheckFlags } from './check.js';
import { addClusterCommand } from './cluster.js';
import { listDevices, type DevicesFlags } from './devices.js';
import { ownManifest } from './installation.js';
import { KINDS, scaffold, type NewFlags } from './new.js';
import type { RunFlags } from './run.js';
import { CONFIG_FILE } from './settings.js';

const collect = (value: string, earlier: string[] = []): string[] => [...earlier, value];

function parseNumber(text: string): number {
  if (text.trim() !== '' && Number.isFinite(Number(text)) && Number(text) >= 0) return Number(text);
  throw new InvalidArgumentError('Give a number that is not negative, such as 5000 or 1e-4.');
}

function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new InvalidArgumentError(`${(error as Error).message}. Give JSON, such as '{"lanes":4}'.`);
  }
}

const program = new Command('tensoryard')
  .description('Write, check and list tensor devices, and run graphs on them.')
  .version(ownManifest().version)
  .showHelpAfterError('(add --help for usage)')
  .exitOverride();

function commandWithPlugins(usage: string): Command {
  return program
    .command(usage)
    .option(
      '--plugin <module>',
      `load a plugin or a device first: a path or a package name, with any options as in acme='{"lanes":4}' (repeatable)`,
      collect,
    )
    .option('--config <file>', `read settings from this file (default: ${CONFIG_FILE}, if it exists)`)
    .option('--no-config', 'read no settings file')
    .option('--json', 'print JSON, and send all other output to standard error');
}

program
  .command('new')
  .description('write a TypeScript plugin project with a device and its tests')
  .argument('<dir>', 'a new or empty folder')
  .addOption(new Option('--kind <kind>', 'the kind of device').choices(Object.keys(KINDS)).default('kernels'))
  .option('--name <package>', "the package's name (default: from the folder's)")
  .option('--type <TYPE>', "the device's type, as in TYPE:0 (default: from the package's name)")
  .option(
    '--sdk <spec>',
    'where npm gets tensoryard: a version range, a URL or a tarball (default: a copy of this one)',
  )
  .action((dir: string, flags: NewFlags) => scaffold(dir, flags));

commandWithPlugins('check')
  .description('run the conformance kit on a device; the exit status is 1 if a check fails')
  .argument('<module>', 'a path or a package name whose default export makes the device, or a project from `new`')
  .option('--export <name>', 'use this export of the module')
  .option('--options <json>', "the factory's argument", parseJson)
  .option('--worker', 'run the device on a thread of its own')
  .addOption(new Option('--process', 'run the device under processDevice').conflicts('worker'))
  .option('--only <pattern>', 'run just these checks, such as MatMul or behaviour/leaks (repeatable)', collect)
  .option('--skip <pattern>', 'leave out these checks, such as Erf/float64 (repeatable)', collect)
  .option('--tolerance <number>', 'the relative error allowed in floats', parseNumber)
  .option('--timeout <ms>', 'how long one call on the device may take (default: 10000)', parseNumber)
  .option('--verbose', 'list every op, skip and failure')
  .addOption(
    new Option(
      '--model <file>',
      "instead, tell how the device runs an ONNX model or a GraphDef, and the first op that differs from the CPU's",
    ).conflicts(['only', 'skip']),
  )
  .option(
    '--input <name=file>',
    'with --model: feed a file of tensors, as `run` does, and not made-up values (repeatable)',
    collect,
  )
  .action((module: string, flags: CheckFlags) => check(module, flags));

commandWithPlugins('devices')
  .description("list the default devices, the plugins' devices, the CUDA cards and the WebGPU adapters")
  .addOption(new Option('--cards', 'list only the CUDA cards, which --json otherwise leaves out').conflicts('adapters'))
  .option('--adapters', 'list only the WebGPU adapters, which --json otherwise leaves out')
  .action((flags: DevicesFlags) => listDevices(flags));

commandWithPlugins('run')
  .description('run an ONNX model or a frozen TensorFlow GraphDef on files of tensors')
  .argument('<graph>', 'a file such as model.onnx or model.pb')
  .option(
    '--input <name=file>',
    'feed a .npy file, or a tensor of a .npz, .safetensors or index.json as file#key; an evident name or key may be left out (repeatable)',
    collect,
  )
  .option('--fetch <name>', "a tensor to compute (repeatable; default: the graph's outputs)", collect)
  .option('--device <names>', 'such as CPU:1 or GPU:0; the batch is sharded over a list, such as CPU:0,CPU:1', collect)
  .addOption(
    new Option('--gpu <kind>', 'what runs GPU:n (default: cuda if it has a card, else webgpu)').choices([
      'cuda',
      'webgpu',
    ]),
  )
  .addOption(
    new Option('--node-devices <rule>', "the nodes' device fields (default: clear with --device, else keep)").choices([
      'keep',
      'clear',
    ]),
  )
  .option('--out <dir>', 'write a .npy file for each fetch into this folder')
  .option('--placement', 'report where the ops ran, and why')
  .option('--trace <file>', 'write a trace for Perfetto or chrome://tracing')
  .action(async (graph: string, flags: RunFlags) => (await import('./run.js')).run(graph, flags));

addClusterCommand(program);

const flushed = (stream: NodeJS.WriteStream): Promise<unknown> => new Promise((resolve) => stream.write('', resolve));

// A reader such as `head` may close the pipe early.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code !== 'EPIPE') throw error;
});

try {
  await program.parseAsync();
} catch (error) {
  if (error instanceof StatusError) console.error(`error: ${printableLines(error.message)}`);
  else if (!(error instanceof CommanderError)) throw error;
  process.exitCode = error instanceof CommanderError && error.exitCode === 0 ? 0 : EXIT_MISTAKE;
}
await Promise.all([flushed(process.stdout), flushed(process.stderr)]);
// A faulty plugin may have left a timer or a thread running.
process.exit();
