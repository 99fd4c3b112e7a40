// Argument rules that the kit's functions share.
import { option, type Context } from '../sdk/index.js';

// Duck-typed, since the context may come from another installed copy of the SDK.
export const CONTEXT = option.rule(
  'a context from createContext',
  (value) => typeof (value as Partial<Context> | null | undefined)?.observe === 'function',
);
