// The ways in which a component is made to fail.

export const CODES = { throw: 'ABORTED', die: 'UNAVAILABLE', stall: 'DEADLINE_EXCEEDED' };
type Fault = keyof typeof CODES;
export const FAULTS = Object.keys(CODES) as Fault[];
/** Only a stall is given a deadline, so that a busy machine cannot turn another fault into one. */
export const timeoutFor = (fault: Fault) => (fault === 'stall' ? 250 : undefined);
