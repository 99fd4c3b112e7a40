// Runs before each file that shares a process: it gets test modules of its own, with their contexts and hooks.
import { vi } from 'vitest';

vi.restoreAllMocks();
vi.resetModules();
