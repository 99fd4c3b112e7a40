// What a driver may do while it looks for its hardware.
export default async function noisy() {
  process.stdout.write('a banner with no end of line');
  console.error('a warning');
  return { cards: ['one\ntwo'] };
}
export const silent = () => {};
export const crashes = () => process.kill(process.pid, 'SIGKILL');
export const exits = () => process.exit(0);
export const hangs = () => new Promise(() => setInterval(() => {}, 1000));
export function throws() {
  throw new Error('no driver');
}
