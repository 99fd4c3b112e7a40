// ONNX's own tests of each op, run from its installed package.
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { StatusError, type Context } from 'tensoryard';
import { loadOnnx } from 'tensoryard/plugins/onnx';
import { expect, test } from 'vitest';
import { expectNoLeaks, open } from '../support/core.js';
import { differenceOf, read, readTensorFile, tensorOf, type Values } from './models.js';

const FOLDER = process.env.TENSORYARD_ONNX_TESTS;
if (!FOLDER)
  console.warn(
    "ONNX's node tests are skipped. Set TENSORYARD_ONNX_TESTS to the folder onnx/backend/test/data/node of ONNX 1.22.",
  );

/** The tolerances of ONNX's own runner. */
const [RTOL, BFLOAT16_RTOL, ATOL] = [1e-3, 2 ** -6, 1e-7];
/** Their files hold one draw of another generator, so any zeros and ones are right. */
const DRAWS = /^test_bernoulli(_double)?_expanded$/;

/** Where the answer is exactly 0, their files hold 1.9e-7, the rounding of a float32 FFT. */
const NOISY_ZEROS = /^test_dft_inverse(_opset19)?$/;

function expectedOf(name: string, stored: Values, actual: Values): Values {
  if (DRAWS.test(name)) return { ...stored, data: actual.data.map((value: number) => +(value === 1)) };
  return NOISY_ZEROS.test(name)
    ? { ...stored, data: stored.data.map((value: number) => (Math.abs(value) < 1e-6 ? 0 : value)) }
    : stored;
}

async function outcomeOf(ctx: Context, name: string, compile: boolean): Promise<{ refused?: string; wrong?: string }> {
  const fileOf = (file: string) => readTensorFile(readFileSync(join(FOLDER!, name, 'test_data_set_0', file)));
  try {
    using model = await loadOnnx(ctx, join(FOLDER!, name, 'model.onnx'), { compile });
    return await ctx.tidy(async () => {
      const results = model.run(
        Object.fromEntries(model.inputs.map((input, i) => [input.name, tensorOf(ctx, fileOf(`input_${i}.pb`))])),
      );
      for (const [i, output] of model.outputs.entries()) {
        const actual = await read(results[output]);
        const expected = expectedOf(name, fileOf(`output_${i}.pb`), actual);
        const wrong = differenceOf(actual, expected, expected.dtype === 'bfloat16' ? BFLOAT16_RTOL : RTOL, ATOL);
        if (wrong) return { wrong: `${output}: ${wrong}` };
      }
      return {};
    });
  } catch (error) {
    return error instanceof StatusError && error.code === 'UNIMPLEMENTED'
      ? { refused: error.message }
      : { wrong: String(error) };
  }
}

test.skipIf(!FOLDER).each([true, false])(
  'each passes or is refused, compiled: %s',
  { timeout: 300_000 },
  async (compile) => {
    const ctx = await open({ threads: 1 });
    const names = readdirSync(FOLDER!);
    const [wrong, refused] = [{} as Record<string, string>, {} as Record<string, string>];
    for (const name of names) {
      const outcome = await outcomeOf(ctx, name, compile);
      if (outcome.wrong) wrong[name] = outcome.wrong;
      if (outcome.refused) refused[name] = outcome.refused;
    }

    expect(wrong).toEqual({});
    await expectNoLeaks(ctx);
    // The manual gives this count.
    const manual = readFileSync(new URL('../../docs/onnx.md', import.meta.url), 'utf8');
    const counts = [names.length - Object.keys(refused).length, names.length].map((count) =>
      count.toLocaleString('en'),
    );
    expect(manual).toContain(`${counts[0]} of the ${counts[1]}`);
  },
);
