// All that the parallel schemes differ in. Each mesh has both axes, and one of size 1 costs nothing.
export function layoutOf(role, { fsdp }) {
  const rest = fsdp ? 'data' : null;
  const layouts = { batch: ['data'], expands: [rest, 'model'], contracts: ['model', rest], table: [null, rest] };
  return layouts[role] ?? [];
}
