// `loadOnnx`: from a file or from bytes to a model that runs.
import { isUint8Array } from 'node:util/types';
import { checkOptions, checkValue, option, type Context, type WaitOptions } from '../../../sdk/index.js';
import type { Path } from '../../checkpoint/index.js';
import { CONTEXT, loadFrom, SOURCE } from '../../importer/index.js';
import { codec } from '../schema.js';
import { Constants } from './constants.js';
import { readExternalData } from './external-data.js';
import { GraphBuilder } from './graph.js';
import { OnnxModel } from './model.js';
import { checkFileSize, parseModel } from './parse.js';

export interface LoadOnnxOptions extends WaitOptions {
  /** False runs op by op, which suits inputs whose shapes never repeat. Default: true. */
  readonly compile?: boolean;
}

/** Reads an ONNX model, with any external data beside it. Nothing goes to a device until the model runs there. */
export async function loadOnnx(ctx: Context, source: Path | Uint8Array, options?: LoadOnnxOptions): Promise<OnnxModel> {
  const where = 'loadOnnx';
  checkValue(where, 'the first argument', ctx, CONTEXT);
  checkValue(where, 'the model', source, SOURCE);
  checkOptions(where, options, { compile: option.boolean, signal: option.signal });
  const { compile = true, signal } = options ?? {};
  codec.load(where);
  return loadFrom(where, ctx, source, signal, checkFileSize, async (bytes) => {
    const proto = parseModel(bytes);
    const { main, external } = new GraphBuilder(proto);
    const metadata = Object.fromEntries(proto.metadata_props!.map(({ key, value }) => [key, value]));
    const constants = await Constants.create();
    try {
      // This comes first, so that an unsupported model is refused before its weights are read.
      const model = new OnnxModel(ctx, main, constants, metadata, compile);
      await readExternalData(ctx, isUint8Array(source) ? undefined : source, external, signal);
      return model;
    } catch (error) {
      constants.dispose();
      throw error;
    }
  });
}
