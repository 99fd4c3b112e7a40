// Every name, type, op and flag of the release is still there, and none has narrowed.
import { readFileSync } from 'node:fs';
import { beforeAll, describe, expect, test } from 'vitest';
import { node, outputOf, ROOT } from '../support/processes.js';
import { compareTypes, type Comparison } from './compare-types.js';
import { recorded, recordedJson } from './support.js';

const REPORT = readFileSync(recorded('api-report.md'), 'utf8');
const RELEASED = recordedJson('surface.json');

describe('at run time', () => {
  let today: typeof RELEASED;
  beforeAll(async () => void (today = JSON.parse(await outputOf(node(ROOT, 'test/release/record/surface.mjs')))));

  test('no export, op, attribute, default, dtype, command or flag has gone', () => {
    const gone = Object.entries<unknown[]>(RELEASED.facts).flatMap(([kind, facts]) =>
      facts.filter((fact) => !today.facts[kind]?.includes(fact)).map((fact) => `${kind}: ${fact}`),
    );
    expect(gone).toEqual([]);
  });

  test('no limit is lower', () => {
    for (const [name, limit] of Object.entries<number>(RELEASED.limits))
      expect(today.limits[name], name).toBeGreaterThanOrEqual(limit);
  });
});

/** What a release would have declared if today's package had broken it, in each way that it can. */
const BREAKS = {
  gone: 'function gone(): void;',
  Gone: 'interface Gone {}',
  sgd: 'function sgd(variables: string): unknown;',
  shortName: 'function shortName(name: string): number;',
  CopyPolicy: "type CopyPolicy = 'warn' | 'shout';",
  AdamOptions: 'interface AdamOptions { readonly amsgrad?: boolean; }',
  SgdOptions: 'interface SgdOptions { readonly momentum?: number | string; }',
  Plugin: 'interface Plugin { readonly name: string; }',
  Tensor: 'interface Tensor { to(device: string | number): unknown; }',
  DeviceInfo: 'interface DeviceInfo { readonly name: "CPU:0"; }',
  StatusError: 'class StatusError { constructor(); }',
  Context: 'class Context { static open(): void; }',
};

describe('in the types', () => {
  test('nothing in the API report has gone or narrowed', () => {
    const typeOnly = ['PrintableGraph', 'Tape'];
    expect(JSON.stringify(RELEASED.facts)).not.toMatch(new RegExp(`"(${typeOnly.join('|')}):`));
    const { compared, broken }: Comparison = compareTypes(REPORT, typeOnly);
    expect(broken).toEqual({});
    // The comparison has met every value that the release exported.
    for (const subpath of RELEASED.facts.subpaths) {
      const names = RELEASED.facts[`exports of ${subpath}`].flatMap((fact: string) => fact.match(/^\w+(?=:)/) ?? []);
      const where = `tensoryard${subpath.slice(1)}`;
      const isMet = (name: string) => compared.some((each) => `${each} `.startsWith(`${where} ${name} `));
      expect(names.filter((name: string) => !isMet(name))).toEqual([]);
    }
  });

  test('the comparison notices each kind of break, and nothing else', () => {
    const kept = ['interface CloseOptions {}', 'interface Variable { dispose(): void; }', "type DType = 'int32';"];
    const { broken } = compareTypes(
      `## tensoryard\n\n\`\`\`ts\n${[...Object.values(BREAKS), ...kept].join('\n')}\`\`\``,
    );
    expect(Object.keys(broken)).toEqual(
      expect.arrayContaining(Object.keys(BREAKS).map((name) => `tensoryard ${name}`)),
    );
    expect(Object.keys(broken).filter((name) => /^tensoryard (CloseOptions|Variable|DType)$/.test(name))).toEqual([]);
  });
});
