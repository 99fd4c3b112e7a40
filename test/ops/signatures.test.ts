// The records declare what TensorFlow's op definitions declare.
import { readFileSync } from 'node:fs';
import { FLOAT_TYPES, isNarrow, NUMBER_TYPES, STANDARD_OPS, VALUE_TYPES } from 'tensoryard';
import { expect, test } from 'vitest';
import { RECORDED_CASES } from '../oracle/recorded.js';
import { recordsWhere } from './support.js';

const SIGNATURES = JSON.parse(readFileSync(new URL('../oracle/op-signatures.json', import.meta.url), 'utf8'));
const KINDS: Record<string, string> = { 'list(type)': 'types', 'list(int)': 'ints' };
/** Where the definition allows dtypes that make no sense for the op, or leaves out float64. */
const OWN_TYPES: Record<string, readonly string[]> = {
  Einsum: NUMBER_TYPES,
  ScatterNd: [...NUMBER_TYPES, 'bool'],
  LRN: FLOAT_TYPES,
  MaxPool3D: FLOAT_TYPES,
};

test('each recorded op has exactly one record', () => {
  const names = STANDARD_OPS.map(({ name }) => name);
  expect(names).toEqual(expect.arrayContaining([...new Set(RECORDED_CASES.map(({ op }) => op))]));
  expect(new Set(names).size).toBe(names.length);
});

test.each(recordsWhere(({ name }) => name in SIGNATURES))(
  '%s has the inputs, outputs and attributes of its definition',
  (name, record) => {
    const { inputs, outputs, attrs } = SIGNATURES[name];
    expect(record.inputs.map(({ name, type, count }) => ({ name, type, count }))).toEqual(
      inputs.map((input: any) => ({
        name: input.name,
        type: input.type ?? input.typeAttr ?? input.typeListAttr,
        count: input.numberAttr,
      })),
    );
    expect(record.outputs ?? ['output']).toEqual(outputs.map((output: any) => output.name));
    expect(Object.keys(record.attrs).sort()).toEqual(attrs.map((attr: any) => attr.name).sort());

    for (const { name, type, allowed, default: fallback } of attrs) {
      const def = record.attrs[name];
      expect([name, def.kind, def.default]).toEqual([name, KINDS[type] ?? type, fallback]);
      if (type === 'type') {
        const wanted = (name === 'T' && OWN_TYPES[record.name]) || allowed;
        // The narrow dtypes follow from their wide ones, whether TensorFlow has such kernels or not.
        expect(def.allowed!.filter((dtype) => !isNarrow(dtype)).sort()).toEqual(
          VALUE_TYPES.filter((dtype) => wanted?.includes(dtype) ?? true).sort(),
        );
      }
      for (const choice of type === 'string' ? (allowed ?? []) : []) {
        try {
          expect(def.check(choice, name)).toBe(choice);
        } catch (error) {
          expect(error).toMatchObject({ code: 'UNIMPLEMENTED', message: expect.stringContaining(choice) });
        }
      }
    }
  },
);
