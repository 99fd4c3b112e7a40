// NumPy's .npz: a zip archive with a .npy file for each array.
import { invalid, show } from '../../sdk/index.js';
import { select, type Contents, type Stored } from './contents.js';
import { damaged, within } from './file-errors.js';
import type { OpenFile } from './files.js';
import { readNpyData } from './npy-data.js';
import { readNpyHeader } from './npy-header.js';
import { readZip, type Member } from './zip.js';

/** macOS's archiver adds a file of this kind for each real one. */
const RESOURCE_FORK = /^__MACOSX\//;

/**
 * A safetensors header can have a length whose bytes spell a zip's signature, but zeros follow those.
 * @param prefix The first eight bytes or more, as Latin-1.
 */
export function isZip(prefix: string): boolean {
  return prefix.startsWith('PK\x05\x06') || (prefix.startsWith('PK\x03\x04') && !prefix.startsWith('\0\0\0\0', 4));
}

/** Reads the headers of only the arrays that have these names. */
export async function readNpz(file: OpenFile, names: readonly string[] | undefined): Promise<Contents> {
  const tensors = new Map<string, Stored[]>();
  for (const [name, member] of select(await listArrays(file), names)) {
    const what = `its array ${show(name)}`;
    await member.checkName();
    const header = await within(what, () => readNpyHeader(member));
    const { descr: dtype, element, shape, end } = header;
    if (end < member.size) throw damaged(`${what} has ${member.size - end} bytes after its values`);
    tensors.set(name, [{ name, dtype, element, shape, read: () => within(what, () => readNpyData(member, header)) }]);
  }
  return { metadata: {}, tensors };
}

/** Of two with one name the later counts, as in NumPy: appending is how an archive is updated. */
export async function listArrays(file: OpenFile): Promise<Map<string, Member>> {
  const members = await readZip(file);
  const isArray = ({ name }: Member): boolean => name.endsWith('.npy') && !RESOURCE_FORK.test(name);
  const arrays = members.filter(isArray);
  if (arrays.length === 0 && members.length > 0) {
    throw invalid(
      `it is a zip archive with no .npy file, such as a PyTorch or Keras model: it holds ${show(members.map(({ name }) => name))}. ` +
        'Convert it to safetensors or .npz.',
    );
  }
  for (const member of members) if (!isArray(member)) await member.checkName();
  return new Map(arrays.map((member) => [member.name.slice(0, -'.npy'.length), member]));
}
