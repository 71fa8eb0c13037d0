// What a caller gets.

import type { Message } from "./inputs";

/** What was loaded, and how it runs. */
export interface Info {
  /** The model's name, with its quantization. */
  name: string;
  /** The most tokens in a prompt and its answer. */
  context: number;
  /** Ids are below this. */
  vocabSize: number;
  threads: number;
  kernels: string;
  kvType: string;
  device: string;
  /** The output of each operation, in the order of execution. */
  hooks: { name: string; width: number }[];
}

/** A token's log-probability under the model, before any penalty, temperature or filter. */
export interface TopLogprob {
  token: number;
  text: string;
  logprob: number;
}

/** The same, with the likeliest tokens at its place. */
export interface Logprob extends TopLogprob {
  top: TopLogprob[];
}

/** One generated token. */
export interface Chunk {
  token: number;
  /** What it adds to the completion's text. It is whole characters, and may be empty. */
  text: string;
  /** What it adds to the completion's reasoning. */
  reasoning: string;
  /** Null unless the request has `logprobs`. */
  logprob: Logprob | null;
}

/** A call of a tool. */
export interface ToolCall {
  id: string;
  name: string;
  /** A JSON object, as text. */
  arguments: string;
}

/** The outcome of a request. */
export interface Completion {
  /** The continuation, or a chat's answer without its reasoning and calls. */
  text: string;
  /** What a thinking model wrote before its answer. */
  reasoning: string;
  toolCalls: ToolCall[];
  /** All three as the assistant's turn, to add to the messages. */
  message: Message;
  finishReason: "stop" | "length" | "tool_calls";
  /** The generated ids, an end token included. */
  tokens: number[];
  promptTokens: number[];
  /** One for each of `tokens`, if the request has `logprobs`. */
  logprobs: Logprob[] | null;
  /** One for each prompt token but the first, if the request has `promptLogprobs`. */
  promptLogprobs: Logprob[] | null;
  /** With this seed, the request gives the same tokens again. */
  seed: number;
  /** Prompt tokens that an earlier request had already computed. */
  cachedTokens: number;
  /** Prompt tokens a second, without the cached ones. */
  prefillTokS: number;
  /** Generated tokens a second, with the time that the caller took between them. */
  decodeTokS: number;
}
