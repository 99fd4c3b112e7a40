// Shows where the ops of one step ran: the first few in full, and then how many ran on each set of devices.
import { shortName } from 'tensoryard';
import { formatEvent } from 'tensoryard/devices/logging';

const SHOWN = 6;

export class StepLog {
  #count = 0;
  /** The names of the ops, for each list of devices. */
  #ops = new Map();

  /** For a logging device. */
  sink = (event) => {
    if (event.kind !== 'op' || event.op === 'ReadVariableOp') return;
    if (this.#count++ < SHOWN) console.log(`  ${formatEvent(event)}`);
    const where = event.ranOn.map(shortName).join(' and ');
    this.#ops.set(where, [...(this.#ops.get(where) ?? []), event.op]);
  };

  summarise() {
    console.log(`  ... and ${this.#count - SHOWN} more ops. In all:`);
    for (const [where, ops] of this.#ops) {
      const kinds = [...new Set(ops)];
      const some = kinds.length > 4 ? [...kinds.slice(0, 4), 'others'] : kinds;
      console.log(`  ${String(ops.length).padStart(3)} ran on ${where}: ${some.join(', ')}`);
    }
  }
}
