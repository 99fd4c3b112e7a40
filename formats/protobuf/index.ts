// Loads protobufjs, an optional peer, for the formats that are protocol buffers.
import { createRequire } from 'node:module';
import type * as Protobuf from 'protobufjs';
import { loadPeer } from '../../sdk/index.js';

/** @internal The public types must not need protobufjs. */
export function loadProtobuf(user: string): typeof Protobuf {
  return loadPeer(user, 'protobufjs', () => createRequire(import.meta.url)('protobufjs') as typeof Protobuf);
}

/** @internal */
export function parseSchema(protobuf: typeof Protobuf, messages: string): Protobuf.Root {
  const { root } = protobuf.parse(`syntax = "proto3";${messages}`, { keepCase: true });
  root.resolveAll();
  return root;
}

export function asBuffer({ buffer, byteOffset, byteLength }: ArrayBufferView): Buffer {
  return Buffer.from(buffer, byteOffset, byteLength);
}
