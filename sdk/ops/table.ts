// The ops that one context knows.
import { checkValue, option } from '../base/options.js';
import { show, StatusError } from '../base/status.js';
import type { OpRecord } from '../contract/op.js';
import { checkRecord } from './check-record.js';
import { GROUP_OPS } from './group-ops.js';
import { STANDARD_OPS } from './records/index.js';
import { Signature } from './signature.js';
import { VARIABLE_OPS } from './variable-ops.js';

const BUILT_IN = new Map([...STANDARD_OPS, ...VARIABLE_OPS, ...GROUP_OPS].map((record) => [record.name, record]));

export class OpTable {
  readonly #records = new Map(BUILT_IN);
  readonly #signatures = new Map<string, Signature>();

  find(name: string): Signature | undefined {
    let signature = this.#signatures.get(name);
    if (signature) return signature;
    const record = this.#records.get(name);
    if (record) this.#signatures.set(name, (signature = new Signature(record, BUILT_IN.has(name))));
    return signature;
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
      if ((this.#records.get(record.name) ?? record) === record) continue;
      throw new StatusError('ALREADY_EXISTS', `There is already an op ${record.name}. Choose another name.`, {
        op: record.name,
      });
    }
    for (const record of records) this.#records.set(record.name, record);
  }

  remove(name: string): void {
    this.#records.delete(name);
    this.#signatures.delete(name);
  }
}
