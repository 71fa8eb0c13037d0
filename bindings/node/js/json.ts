// JavaScript's names and values, to and from the addon's JSON. Only top-level keys are renamed.

import { inspect, toUSVString, types } from "node:util";

import type { Reply } from "./addon";
import * as errors from "./errors";
import { ArgumentError } from "./errors";
import type { ChatOptions, LoadOptions } from "./inputs";

/** The addon's name for each option. */
type Names<Options> = Readonly<Record<keyof Options, string>>;

export const LOAD_NAMES: Names<LoadOptions> = {
  threads: "threads",
  kernels: "kernels",
  exact: "exact",
  kvType: "kv_type",
  device: "device",
  gpuMemory: "gpu_memory",
  context: "context",
  maxBatch: "max_batch",
  lora: "lora",
  draft: "draft",
  tokenizer: "tokenizer",
  template: "template",
  offline: "offline",
};

export const REQUEST_NAMES: Names<Omit<ChatOptions, "signal">> = {
  maxTokens: "max_tokens",
  temperature: "temperature",
  topK: "top_k",
  topP: "top_p",
  minP: "min_p",
  repetitionPenalty: "repetition_penalty",
  presencePenalty: "presence_penalty",
  frequencyPenalty: "frequency_penalty",
  logitBias: "logit_bias",
  seed: "seed",
  stop: "stop",
  stopTokenIds: "stop_token_ids",
  ignoreEos: "ignore_eos",
  logprobs: "logprobs",
  promptLogprobs: "prompt_logprobs",
  jsonSchema: "json_schema",
  regex: "regex",
  choices: "choices",
  grammar: "grammar",
  tools: "tools",
  toolChoice: "tool_choice",
  parallelToolCalls: "parallel_tool_calls",
  chatTemplateKwargs: "chat_template_kwargs",
};

const NATIVE_NAMES = Object.values({ ...LOAD_NAMES, ...REQUEST_NAMES });

const ERRORS: Record<string, typeof errors.TokscopeError> = {
  Argument: ArgumentError,
  Model: errors.ModelError,
  ContextFull: errors.ContextFullError,
  Constraint: errors.ConstraintError,
  Busy: errors.BusyError,
  Device: errors.DeviceError,
};

const camelCase = (name: string): string =>
  name.replace(/_([a-z])/g, (_, letter: string) => letter.toUpperCase());

export function unexpected(name: string, found: unknown, expected: string): ArgumentError {
  const shown = inspect(found, { depth: 0, maxArrayLength: 5, maxStringLength: 50 });
  return new ArgumentError(`\`${name}\` is ${shown}, expected ${expected}`);
}

export function checkObject(name: string, value: unknown): void {
  if (typeof value !== "object" || value === null || Array.isArray(value)) {
    throw unexpected(name, value, "an object");
  }
}

/** Gives options the addon's names. */
export function renamed(options: object, names: Record<string, string>): object {
  const fields = Object.entries(options).map(([name, value]) => {
    if (Object.hasOwn(names, name)) return [names[name], value];
    const meant = camelCase(name);
    const expected = Object.hasOwn(names, meant) ? meant : Object.keys(names).join(", ");
    throw new ArgumentError(`found the unknown option \`${name}\`, expected ${expected}`);
  });
  return Object.fromEntries(fields);
}

/** Refuses what `JSON.stringify` would turn into `null` or `{}`. */
export function encode(fields: object): string {
  try {
    return JSON.stringify(fields, (key, value: unknown) => {
      const name = NATIVE_NAMES.includes(key) ? camelCase(key) : key;
      if (typeof value === "bigint" || (typeof value === "number" && !Number.isFinite(value))) {
        throw unexpected(name, value, "a finite number");
      }
      if (types.isMap(value) || types.isSet(value) || types.isRegExp(value)) {
        throw unexpected(name, value, "a plain object, an array or a string");
      }
      // A text that was cut within an emoji gets U+FFFD, as it does everywhere in Node.
      if (typeof value === "string") return toUSVString(value);
      return types.isUint32Array(value) ? Array.from(value) : value;
    });
  } catch (cause) {
    if (cause instanceof ArgumentError) throw cause;
    throw new ArgumentError(`the arguments cannot be written as JSON: ${cause}`, { cause });
  }
}

/** Returns a reply's value, or throws its error. */
export function decode<Value>(reply: Reply): Value {
  const { value, error }: { value: Value; error?: { kind: string; message: string } } =
    JSON.parse(reply);
  if (!error) return value;
  const respell = (word: string) => (NATIVE_NAMES.includes(word) ? camelCase(word) : word);
  const message = error.kind === "Argument" ? error.message.replace(/\w+/g, respell) : error.message;
  throw new (ERRORS[error.kind] ?? errors.InternalError)(message);
}

export function withCamelCase<Result>(fields: object): Result {
  const entries = Object.entries(fields).map(([name, value]) => [camelCase(name), value]);
  return Object.fromEntries(entries) as Result;
}
