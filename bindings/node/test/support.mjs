import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const PACKAGE = fileURLToPath(new URL("..", import.meta.url));
export const ROOT = join(PACKAGE, "../..");
export const MODEL = join(ROOT, "fixtures/builtin/model.gguf");
/** What `tokscope run --temp 0 -n 12` writes after "Once upon". */
export const STORY = " a time, a sleepy fox lived by the harbour. One";
export const GREEDY = { temperature: 0, maxTokens: 12 };
/** Thousands of steps. */
export const ENDLESS = { maxTokens: -1, ignoreEos: true };

/**
 * Runs a program that must succeed and end by itself, and returns its output.
 * @param {string} program
 * @param {string[]} args
 * @param {import("node:child_process").SpawnSyncOptions} [options]
 */
export function run(program, args, options) {
  const child = spawnSync(program, args, { cwd: PACKAGE, timeout: 120_000, ...options });
  assert.equal(child.status, 0, `${child.error ?? child.signal}\n${child.stdout}\n${child.stderr}`);
  return String(child.stdout).trim();
}

/** @param {AsyncIterable<import("tokscope").Chunk>} stream */
export async function read(stream) {
  const chunks = [];
  for await (const chunk of stream) chunks.push(chunk);
  return chunks;
}
