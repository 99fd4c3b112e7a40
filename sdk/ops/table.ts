// The ops that one context knows.
import { checkValue, option } from '../base/options.js';
import { show, StatusError } from '../base/status.js';
import type { OpRecord } from '../contract/op.js';
import { checkRecord } from './check-record.js';
import { completed } from './derive.js';
import { STANDARD_PREFIX } from './functions/call.js';
import { GROUP_OPS } from './group-ops.js';
import { STANDARD_OPS } from './records/index.js';
import { Signature } from './signature.js';
import { VARIABLE_OPS } from './variable-ops.js';

const BUILT_IN = new Map([...STANDARD_OPS, ...VARIABLE_OPS, ...GROUP_OPS].map((record) => [record.name, record]));

export class OpTable {
  readonly #records = new Map(BUILT_IN);
  readonly #signatures = new Map<string, Signature>();
  readonly #get = (name: string): Signature => this.get(name);

  find(name: string): Signature | undefined {
    let signature = this.#signatures.get(name);
    if (signature) return signature;
    const record = this.#records.get(name);
    if (!record) signature = this.#findComposite(name);
    else if (record === BUILT_IN.get(name)) signature = new Signature(record, true);
    else signature = new Signature(completed(record, this.#get), false);
    if (signature) this.#signatures.set(name, signature);
    return signature;
  }

  /** A standard composite op by its prefixed name, which it goes by while a plugin's op has the plain one. */
  #findComposite(name: string): Signature | undefined {
    const record =
      typeof name === 'string' && name.startsWith(STANDARD_PREFIX) && BUILT_IN.get(name.slice(STANDARD_PREFIX.length));
    if (!record || !record.composite) return undefined;
    return this.isFree(record.name) ? this.find(record.name) : new Signature({ ...record, name }, true);
  }

  /** Whether a plugin may define an op of this name. It may take that of a standard composite op, which is newer than some plugins. */
  isFree(name: string): boolean {
    const record = this.#records.get(name);
    return !record || (record.composite === true && record === BUILT_IN.get(name));
  }

  get(name: string): Signature {
    const signature = this.find(name);
    if (signature) return signature;
    checkValue('execute', 'the op', name, option.string);
    const meant = this.nearest(name);
    const remedy = meant
      ? `Did you mean ${meant}?`
      : "Use TensorFlow's raw name of an op that docs/ops.md lists, such as MatMul.";
    throw new StatusError('NOT_FOUND', `There is no op ${show(name)}. ${remedy}`, { op: name });
  }

  /** The op whose name differs from `name` only in case or version. */
  nearest(name: string): string | undefined {
    const stem = (text: string): string => text.toLowerCase().replace(/v\d$/, '');
    return [...this.#records.keys()].find((candidate) => stem(candidate) === stem(name));
  }

  /** Adds all or none. Adding the same record again does nothing. */
  addAll(records: readonly OpRecord[]): void {
    for (const record of records) {
      checkRecord(record);
      if (this.isFree(record.name) || this.#records.get(record.name) === record) continue;
      throw new StatusError('ALREADY_EXISTS', `There is already an op ${record.name}. Choose another name.`, {
        op: record.name,
      });
    }
    for (const record of records) if (this.#records.get(record.name) !== record) this.#set(record.name, record);
  }

  remove(name: string): void {
    this.#set(name, BUILT_IN.get(name));
  }

  #set(name: string, record: OpRecord | undefined): void {
    if (record) this.#records.set(name, record);
    else this.#records.delete(name);
    this.#signatures.delete(name);
    this.#signatures.delete(STANDARD_PREFIX + name);
  }
}
