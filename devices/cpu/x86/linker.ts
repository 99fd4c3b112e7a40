// How routines are named, so that a process emits each only once.

export type Routine = (...parameters: number[]) => void;

/** Gives the routine that has this id in every thread, and calls `emit` if there is none yet. */
export type Linker = (id: number, emit: () => Uint8Array) => Routine;

/** One of 7 families of routines, and three numbers below 9 that pick its variant. */
export const idOf = (family: number, a: number, b: number, c: number): number => ((family * 9 + a) * 9 + b) * 9 + c;

export const MAX_ROUTINES = idOf(7, 0, 0, 0);
