// Writes WebAssembly text. Values are strings of folded instructions; statements go through a `Body`.
import { assemble, type FunctionText, type ValueType } from './assemble.js';

/** An instruction with its operands. It is evaluated each time that it is written, so name it to use it twice. */
export type Code = string;
/** An i32. */
export type Int = Code | number;

export function int(value: Int): Code {
  return typeof value === 'number' ? `(i32.const ${value | 0})` : value;
}

/** Any instruction. Numbers among the operands are i32 constants. */
export function op(instruction: string, ...operands: Int[]): Code {
  return `(${instruction} ${operands.map(int).join(' ')})`;
}

const binary = (name: string) => (a: Int, b: Int) => op(`i32.${name}`, a, b);

export const add = (...terms: Int[]): Code => int(terms.reduce(binary('add')));
export const sub = binary('sub');
export const mul = binary('mul');
export const and = binary('and');
export const eq = binary('eq');
// Addresses and counts pass 2^31, so these are unsigned.
export const div = binary('div_u');
export const rem = binary('rem_u');
export const lt = binary('lt_u');
export const min = (a: Int, b: Int): Code => op('select', a, b, lt(a, b));

export const loadInt = (address: Int, offset = 0): Code => op(`i32.load offset=${offset}`, address);
export const call = (name: string, ...args: Int[]): Code => op(`call $${name}`, ...args);

/** `[make(0), ..., make(count - 1)]`, for unrolling. */
export function times<T>(count: number, make: (index: number) => T): T[] {
  return Array.from({ length: count }, (_, index) => make(index));
}

const NONZERO_VECTOR = /\(v128\.const i32x4 (?!0 0 0 0\))[^)]*\)/g;

/** The statements and locals of one function. */
export class Body {
  readonly #types: ValueType[] = [];
  readonly #statements: Code[] = [];
  #parameters = 0;

  /** Declares the next i32 parameter. All come before the first local. */
  parameter(): Code {
    return `(local.get ${this.#parameters++})`;
  }

  parameters<const Name extends string>(...names: Name[]): Record<Name, Code> {
    return Object.fromEntries(names.map((name) => [name, this.parameter()])) as Record<Name, Code>;
  }

  /** A new i32 local. */
  int(value: Int): Code {
    return this.#local('i32', value);
  }

  /** A new v128 local. */
  vector(value: Code): Code {
    return this.#local('v128', value);
  }

  #local(type: ValueType, value: Int): Code {
    const local = `(local.get ${this.#parameters + this.#types.push(type) - 1})`;
    this.set(local, value);
    return local;
  }

  set(local: Code, value: Int): void {
    this.emit(`${local.slice(0, -1).replace('get', 'set')} ${int(value)})`);
  }

  advance(local: Code, step: Int): void {
    this.set(local, add(local, step));
  }

  emit(statement: Code): void {
    this.#statements.push(statement);
  }

  if(condition: Code, then: () => void, otherwise?: () => void): void {
    this.emit(`(if ${condition} (then`);
    then();
    if (otherwise) {
      this.emit(') (else');
      otherwise();
    }
    this.emit('))');
  }

  /** `leaveIf` is for the loop's own statements, not for those nested in another. */
  doWhile(body: (leaveIf: (condition: Code) => void) => void, condition: Code): void {
    this.emit('(block (loop');
    body((done) => this.emit(`(br_if 1 ${done})`));
    this.emit(`(br_if 0 ${condition})))`);
  }

  /** The test is at the bottom, because V8 hoists constants only from code that precedes every exit of a loop. */
  while(condition: Code, body: (leaveIf: (condition: Code) => void) => void): void {
    this.if(condition, () => this.doWhile(body, condition));
  }

  for(begin: Int, end: Int, step: Int, body: (index: Code) => void): void {
    const index = this.int(begin);
    const limit = this.int(end);
    this.while(lt(index, limit), () => {
      body(index);
      this.advance(index, step);
    });
  }

  render(name: string): FunctionText {
    // Vector constants are made once, on entry: newer versions of V8 would build them anew in each turn of a loop.
    const constants = new Map<Code, Code>();
    const statements = this.#statements
      .splice(0)
      .join('\n')
      .replace(NONZERO_VECTOR, (constant) => {
        if (!constants.has(constant)) constants.set(constant, this.vector(constant));
        return constants.get(constant)!;
      });
    const text = `${this.#statements.join('\n')}\n${statements}`;
    return { name, parameters: this.#parameters, locals: this.#types, text };
  }
}

/** Calls a function of JavaScript's `Math` on f64 values. */
export function callMath(name: string, ...args: Code[]): Code {
  return call(`Math.${name}/${args.length}`, ...args);
}

/** A module that exports these functions, and imports the memory and whatever of `Math` they call. */
export function renderModule(functions: Record<string, (body: Body) => void>): Uint8Array {
  return assemble(
    Object.entries(functions).map(([name, write]) => {
      const body = new Body();
      write(body);
      return body.render(name);
    }),
  );
}
