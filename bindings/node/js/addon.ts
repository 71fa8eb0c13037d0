// Finds the addon for this platform, and declares what src/model.rs exports.

import { existsSync, readdirSync } from "node:fs";
import { basename, join } from "node:path";

import { PlatformError } from "./errors";

/** JSON with a `value` or an `error`. */
export type Reply = string;

export interface Model {
  load(name: string, options: string): Promise<Reply>;
  start(request: string, wantsChunks: boolean): Run;
  tokenize(text: string, addSpecialTokens: boolean): Reply;
  detokenize(tokens: Uint32Array): Reply;
  takeWarnings(): string[];
  close(): Promise<Reply>;
}

export interface Run {
  next(): Promise<Reply>;
  cancel(): void;
}

const FIX = "install a package for this system, or run `npm pack` here in tokscope's bindings/node";

export function loadAddon(): { Model: new () => Model } {
  const folder = join(__dirname, "../addons");
  const platform = `${process.platform}-${process.arch}`;
  const file = join(folder, `${platform}.node`);
  if (!existsSync(file)) {
    const files = existsSync(folder) ? readdirSync(folder) : [];
    const built = files.map((name) => basename(name, ".node")).join(", ") || "no platform";
    throw new PlatformError(`this package was built for ${built}, but this is ${platform}; ${FIX}`);
  }
  try {
    return require(file);
  } catch (cause) {
    const reason = cause instanceof Error ? cause.message : cause;
    throw new PlatformError(`cannot load the addon for ${platform} (${reason}); ${FIX}`, { cause });
  }
}
