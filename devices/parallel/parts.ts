// What the mesh shares with the parallel device. It is not part of the package's API.
export { evenLengths, join, split } from './boundary.js';
export * as collectives from './collectives.js';
export { hasPartOnHostCpu, onEachComponent } from './execute.js';
export { collectivesOf, type Collectives } from './functions.js';
export { Workspace, type Parts } from './workspace.js';
