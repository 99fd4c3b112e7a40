// Holds up the end of the process while a thread loads a native addon, since stopping the thread then aborts Node.

const Slot = { CLOSING: 0, BUSY: 1 } as const;
const MAX_WAIT_MS = 5000;

let ownGate: Int32Array | undefined;
let parentGate: Int32Array | undefined;

/** The gate for the threads that this one starts. */
export function exitGate(): Int32Array {
  if (ownGate) return ownGate;
  const gate = (ownGate = new Int32Array(new SharedArrayBuffer(8)));
  // Node stops the threads only after this event, however the process ends.
  process.on('exit', () => {
    Atomics.store(gate, Slot.CLOSING, 1);
    for (let busy; (busy = Atomics.load(gate, Slot.BUSY)) > 0;) {
      if (Atomics.wait(gate, Slot.BUSY, busy, MAX_WAIT_MS) === 'timed-out') break;
    }
  });
  return gate;
}

export function joinExitGate(gate: Int32Array): void {
  parentGate = gate;
}

/** On a device's thread, the process does not end in the middle of `work`. If it is ending already, this never returns. */
export function uninterrupted<T>(work: () => T): T {
  const gate = parentGate;
  if (!gate) return work();
  Atomics.add(gate, Slot.BUSY, 1);
  try {
    if (Atomics.load(gate, Slot.CLOSING) === 0) return work();
  } finally {
    Atomics.sub(gate, Slot.BUSY, 1);
    Atomics.notify(gate, Slot.BUSY);
  }
  for (;;) Atomics.wait(gate, Slot.CLOSING, 1);
}
