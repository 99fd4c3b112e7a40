// What to do about a node that cannot run.

const VARIABLE_OP = /Variable|^Var(Handle|IsInitialized)Op$|^Resource|^DestroyResourceOp$|^Assign|^(Save|Restore)/;
const CONTROL_FLOW_OP = /^(Ref)?(Enter|Exit|NextIteration)$/;

export const VARIABLES = 'Variables must be frozen first, by convert_variables_to_constants_v2.';
const CONTROL_FLOW = 'Control flow must form whole loops, as tf.while_loop builds them. Freeze the model again.';
const OTHER = 'Fetch or feed around these, or register ops of these names from a plugin.';

export const isVariableOp = (op: string): boolean => VARIABLE_OP.test(op);

/** For an op that is not known. */
export function remedyFor(op: string): string {
  return isVariableOp(op) ? VARIABLES : CONTROL_FLOW_OP.test(op) ? CONTROL_FLOW : OTHER;
}
