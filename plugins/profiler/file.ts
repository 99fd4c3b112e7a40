// Writes a trace. It needs no context, since a profile is often written after its context has closed.
import { stat, writeFile } from 'node:fs/promises';
import { LOCAL_FILES } from '../checkpoint/index.js';

export async function replaceFile(path: string, bytes: Uint8Array): Promise<void> {
  const old = await stat(path).catch(() => undefined);
  // A pipe or a terminal has no contents to keep. /dev/stdout may lead to a file, which the shell holds open.
  if (old && !old.isDirectory() && (!old.isFile() || /^\/dev\/(std|fd\/)/.test(path))) return writeFile(path, bytes);
  const file = await LOCAL_FILES.create(path);
  try {
    await file.write(bytes);
    await file.commit();
  } catch (error) {
    await file.abort().catch(() => undefined);
    throw error;
  }
}
