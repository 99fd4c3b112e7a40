// `tensoryard cluster`: starts TensorFlow servers on this machine.
import type { Command } from 'commander';

export function addClusterCommand(program: Command): void {
  program.command('cluster');
}
