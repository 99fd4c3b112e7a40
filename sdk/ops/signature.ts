// Checks a call's inputs and attributes against an op record.
import { isDeepStrictEqual } from 'node:util';
import { VALUE_TYPES, type DType, type ValueType } from '../base/dtype.js';
import { checkListLength } from '../base/limits.js';
import { isObject } from '../base/options.js';
import { sameShape, type Shape, type TensorSpec } from '../base/shape.js';
import { invalid, show } from '../base/status.js';
import { attr, type Attrs, type AttrValue } from '../contract/attrs.js';
import type { InputDef, OpRecord, OpSpec, TensorOp } from '../contract/op.js';
import type { Tensor } from '../contract/tensor.js';
import { decomposeWidened } from './narrow.js';

/** Any op may ask for a labelled kernel, and on a mesh for the layout of what it makes. */
const HINTS = ['_kernel', '_layout'];
const HINT = attr.string();

export class Signature {
  readonly name: string;
  readonly role: OpRecord['role'];
  readonly isComposite: boolean;
  readonly hasHostInputs: boolean;
  readonly #mainType: string | undefined;
  /** Position of the list among the record's inputs, or -1. */
  readonly #list: number;
  /** The last call, since the next is usually like it. */
  #last: { readonly dtypes: readonly DType[]; readonly attrs: Attrs; readonly allDefault: boolean } | undefined;

  /** The last inference that depended on shapes and attributes alone. */
  #inferred:
    { readonly attrs: Attrs; readonly shapes: readonly Shape[]; readonly outputs: readonly TensorSpec[] } | undefined;

  constructor(
    readonly record: OpRecord,
    /** What its functions return needs no checking. */
    readonly isBuiltIn: boolean,
  ) {
    const { inputs, attrs } = record;
    this.name = record.name;
    this.role = record.role;
    this.isComposite = record.composite === true;
    this.hasHostInputs = inputs.some((input) => input.host);
    const isOfHostInput = (name: string): boolean => inputs.some(({ type, host }) => host && type === name);
    const types = Object.keys(attrs).filter((name) => attrs[name].kind === 'type');
    // In `All`, the only type attribute is that of the axes, and the input's fixed dtype counts instead.
    this.#mainType = inputs.every(({ host }) => host) || !isOfHostInput(types[0]) ? types[0] : undefined;
    this.#list = inputs.findIndex(({ type, count }) => count !== undefined || attrs[type]?.kind === 'types');
  }

  /** The record's decomposition. A standard op that has none can still be widened, for a device that only stores a narrow dtype. */
  decompose(op: TensorOp): Tensor[] | undefined {
    const { record } = this;
    return record.decompose ? record.decompose(op) : this.isBuiltIn ? decomposeWidened(record, op) : undefined;
  }

  /** Nothing is known of a plugin's op, which may count its calls or draw random numbers. */
  hasEffects({ outputs }: OpSpec): boolean {
    return outputs.length === 0 || !this.isBuiltIn;
  }

  /** The definition of input `index` in a call with `count` inputs. */
  inputAt(index: number, count: number): InputDef {
    const { inputs } = this.record;
    if (this.#list < 0 || index < this.#list) return inputs[index];
    return inputs[Math.max(this.#list, index - (count - inputs.length))];
  }

  isHostInput(index: number, count: number): boolean {
    return this.hasHostInputs && this.inputAt(index, count).host === true;
  }

  /** The dtype that a kernel's `dtypes` constrain. */
  mainTypeOf(attrs: Attrs, inputs: readonly TensorSpec[]): DType | undefined {
    return this.#mainType === undefined ? inputs[0]?.dtype : (attrs[this.#mainType] as DType);
  }

  /** The outputs of the last call, if this one is like it. Devices may remember things by their identity. */
  recall(inputs: readonly TensorSpec[], attrs: Attrs): readonly TensorSpec[] | undefined {
    const last = this.#inferred;
    if (last?.attrs !== attrs) return undefined;
    for (let i = 0; i < inputs.length; i++) if (!sameShape(inputs[i].shape, last.shapes[i])) return undefined;
    return last.outputs;
  }

  remember(inputs: readonly TensorSpec[], attrs: Attrs, outputs: readonly TensorSpec[]): void {
    if (!this.hasHostInputs && attrs === this.#last?.attrs)
      this.#inferred = { attrs, shapes: inputs.map(shapeOf), outputs };
  }

  checkCount(count: number): void {
    const { inputs } = this.record;
    if (this.#list >= 0) checkListLength('the list of inputs', count - inputs.length + 1);
    if (this.#list < 0 ? count === inputs.length : count >= inputs.length - 1) return;
    const names = inputs.map(({ name }, i) => (i === this.#list ? `...${name}` : name));
    throw invalid(`${count} input${count === 1 ? ' was' : 's were'} given. Give [${names.join(', ')}].`);
  }

  /**
   * The dtype for JavaScript values given as input `index`.
   * @param dtypes Those of the inputs that have one already.
   * @param evident What the values themselves suggest.
   */
  literalType(
    index: number,
    dtypes: readonly (DType | undefined)[],
    given: Attrs | undefined,
    evident?: ValueType,
  ): DType {
    const { type, host } = this.inputAt(index, dtypes.length);
    const def = this.record.attrs[type];
    if (!def) return type as DType;
    if (def.kind === 'types') return evident ?? 'float32';
    const sibling = dtypes.find((dtype, i) => dtype !== undefined && this.inputAt(i, dtypes.length).type === type);
    const stated = isObject(given) ? memberOf(given, type) : undefined;
    const settled = sibling ?? (stated === undefined ? undefined : (def.check(stated, type) as DType));
    const allowed = def.allowed ?? VALUE_TYPES;
    const guesses = [evident, def.default as DType | undefined, host ? 'int32' : 'float32'] as const;
    return settled ?? guesses.find((dtype) => dtype !== undefined && allowed.includes(dtype)) ?? allowed[0];
  }

  /** Every attribute, checked and frozen: from `given`, from the inputs or by default. */
  bind(inputs: readonly TensorSpec[], given: Attrs | undefined): Attrs {
    const last = this.#last;
    if (last && (given === last.attrs || (last.allDefault && isEmpty(given))) && haveTypes(inputs, last.dtypes)) {
      return last.attrs;
    }
    return this.#bindAnew(inputs, given);
  }

  #bindAnew(inputs: readonly TensorSpec[], given: Attrs | undefined): Attrs {
    const last = this.#last;
    let attrs = this.#bind(inputs, given);
    // Devices may remember things by the identity of the attributes.
    attrs = last && sameAttrs(attrs, last.attrs) ? last.attrs : Object.freeze(attrs);
    if (!Object.values(this.record.attrs).some(({ kind }) => kind === 'tensor')) {
      this.#last = { dtypes: inputs.map(({ dtype }) => dtype), attrs, allDefault: isEmpty(given) };
    }
    return attrs;
  }

  #bind(inputs: readonly TensorSpec[], given: Attrs | undefined): Attrs {
    const defs = this.record.attrs;
    this.checkCount(inputs.length);
    if (given !== undefined && !isObject(given)) throw invalid(`the attributes are ${show(given)}. Give an object.`);
    for (const name in given) {
      if (Object.hasOwn(defs, name) || HINTS.includes(name)) continue;
      const names = Object.keys(defs).join(', ');
      throw invalid(
        `there is no attribute ${show(name)}. ${names ? `The attributes are ${names}.` : 'The op has none.'}`,
      );
    }
    const fromInputs = this.#attrsFrom(inputs);
    const attrs: Record<string, AttrValue> = {};
    for (const name in defs) {
      const [stated, implied] = [given && memberOf(given, name), fromInputs.get(name)];
      if (stated !== undefined && implied !== undefined && !isDeepStrictEqual(stated, implied)) {
        throw invalid(`attribute ${name} is ${show(stated)}, but the inputs make it ${show(implied)}. Leave it out.`);
      }
      const value = stated !== undefined ? stated : (implied ?? defs[name].default);
      if (value === undefined) throw invalid(`attribute ${name} is missing. Give it; it has no default.`);
      const checked = defs[name].check(value, name);
      setMember(attrs, name, Array.isArray(checked) ? Object.freeze(checked) : checked);
    }
    for (const name of HINTS) if (given?.[name] !== undefined) attrs[name] = HINT.check(given[name], name);
    return attrs;
  }

  #attrsFrom(inputs: readonly TensorSpec[]): Map<string, AttrValue> {
    const found = new Map<string, AttrValue>();
    if (this.#list >= 0) {
      const { type, count } = this.record.inputs[this.#list];
      const items = inputs.slice(this.#list, this.#list + inputs.length - this.record.inputs.length + 1);
      if (count !== undefined) found.set(count, items.length);
      else
        found.set(
          type,
          items.map(({ dtype }) => dtype),
        );
      if (count !== undefined) this.record.attrs[count].check(items.length, `${count}, the length of the list,`);
    }
    inputs.forEach(({ dtype }, i) => {
      const { name, type } = this.inputAt(i, inputs.length);
      const kind = this.record.attrs[type]?.kind;
      if (kind === 'types') return;
      const expected = kind ? (found.get(type) as DType | undefined) : type;
      if (expected === undefined) found.set(type, dtype);
      else if (dtype !== expected) {
        const rule = kind ? `an earlier input is ${expected} and they must agree` : `it must be ${expected}`;
        const remedy = expected === 'resource' ? "Give a variable's handle." : 'Convert with cast.';
        throw invalid(`input ${i} (${name}) is ${dtype}, but ${rule}. ${remedy}`);
      }
    });
    return found;
  }
}

/** An attribute may be named like something that every object inherits, such as `toString`. */
function memberOf(attrs: Attrs, name: string): AttrValue | undefined {
  const value = attrs[name];
  return (typeof value === 'function' || name === '__proto__') && !Object.hasOwn(attrs, name) ? undefined : value;
}

function setMember(attrs: Record<string, AttrValue>, name: string, value: AttrValue): void {
  if (name === '__proto__') Object.defineProperty(attrs, name, { value, enumerable: true });
  else attrs[name] = value;
}

function shapeOf({ shape }: TensorSpec): Shape {
  return shape;
}

function isEmpty(attrs: Attrs | undefined): boolean {
  if (attrs === undefined) return true;
  for (const _name in attrs) return false;
  return isObject(attrs);
}

function haveTypes(inputs: readonly TensorSpec[], dtypes: readonly DType[]): boolean {
  if (inputs.length !== dtypes.length) return false;
  for (let i = 0; i < dtypes.length; i++) if (inputs[i].dtype !== dtypes[i]) return false;
  return true;
}

function sameAttrs(a: Attrs, b: Attrs): boolean {
  for (const name in a) if (!Object.is(a[name], b[name])) return false;
  return a._kernel === b._kernel && a._layout === b._layout;
}
