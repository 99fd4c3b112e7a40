// Binds driver/driver.c. Only numbers and typed arrays cross, so a card's handle is a number too.
import { existsSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import koffi from 'koffi';
import { StatusError } from 'tensoryard/plugin';

/** driver.c has the same list. */
export const COMMAND = { add: 0, sub: 1, mul: 2, div: 3, neg: 4, relu: 5, matMul: 6 } as const;

const PATH = fileURLToPath(new URL('../driver/driver.so', import.meta.url));
if (!existsSync(PATH)) throw new StatusError('FAILED_PRECONDITION', `${PATH} is missing. Run: node driver/build.mjs`);
const library = koffi.load(PATH);

function bind(declaration: string): (...args: (number | ArrayBufferView)[]) => number {
  return library.func(declaration);
}

export const driver = {
  open: bind('uintptr_t card_open(int32_t length)'),
  close: bind('void card_close(uintptr_t card)'),
  alloc: bind('int32_t card_alloc(uintptr_t card, int32_t length)'),
  free: bind('void card_free(uintptr_t card, int32_t address)'),
  used: bind('int32_t card_used(uintptr_t card)'),
  sync: bind('void card_sync(uintptr_t card)'),
  upload: bind(
    'int32_t card_upload(uintptr_t card, int32_t address, const void *data, int32_t length, int32_t is_wide)',
  ),
  download: bind('void card_download(uintptr_t card, int32_t address, void *data, int32_t length, int32_t is_wide)'),
  launch: bind(
    'void card_launch(uintptr_t card, int32_t op, int32_t out, int32_t a, int32_t b, int32_t n, int32_t m, int32_t k, int32_t transposed)',
  ),
};
