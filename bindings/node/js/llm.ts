import { types } from "node:util";

import { loadAddon, type Model } from "./addon";
import { ArgumentError } from "./errors";
import type { ChatOptions, GenerateOptions, LoadOptions, Message, Prompt } from "./inputs";
import * as json from "./json";
import type { Completion, Info } from "./outputs";
import { emitWarnings, prepare } from "./run";
import { Stream } from "./stream";

/** A model with its threads and its KV cache. Requests that are under way together share a batch. */
export class LLM {
  /** What was loaded, and how it runs. */
  readonly info: Info;
  readonly #model: Model;
  #closing: Promise<void> | undefined;

  private constructor(model: Model, info: Info) {
    if (!info) throw new ArgumentError("found `new LLM(...)`, expected `await LLM.load(...)`");
    this.#model = model;
    this.info = info;
  }

  /** Opens a path or a hub id, with any `:QUANT`. A hub id is downloaded on its first use. */
  static async load(name: string, options: LoadOptions = {}): Promise<LLM> {
    if (typeof name !== "string") throw json.unexpected("name", name, "a path or a hub id");
    json.checkObject("options", options);
    const encoded = json.encode(json.renamed(options, json.LOAD_NAMES));
    const model = new (loadAddon().Model)();
    const reply = await model.load(name, encoded);
    emitWarnings(model);
    return new LLM(model, json.withCamelCase(json.decode(reply)));
  }

  /** Continues a prompt. */
  generate(prompt: Prompt, options: GenerateOptions = {}): Promise<Completion> {
    return this.#complete({ prompt }, options);
  }

  /** Answers a conversation, through the model's chat template. */
  chat(messages: readonly Message[], options: ChatOptions = {}): Promise<Completion> {
    return this.#complete({ messages }, options);
  }

  /** Does either, a token at a time. The request starts when the stream is first read. */
  stream(input: Prompt | readonly Message[], options?: GenerateOptions): Stream;
  stream(messages: readonly Message[], options?: ChatOptions): Stream;
  stream(input: Prompt | readonly Message[], options: ChatOptions = {}): Stream {
    const isChat = Array.isArray(input) && typeof input[0] !== "number";
    const fields = isChat ? { messages: input } : { prompt: input };
    return new Stream(prepare(this.#model, fields, options, true));
  }

  /** A text's ids. `addSpecialTokens` adds any beginning token, as for a prompt, and is the default. */
  tokenize(text: string, options: { addSpecialTokens?: boolean } = {}): number[] {
    if (typeof text !== "string") throw json.unexpected("text", text, "a string");
    json.checkObject("options", options);
    const { addSpecialTokens = true } = options;
    return json.decode(this.#model.tokenize(text, Boolean(addSpecialTokens)));
  }

  /** The text of some ids. Special tokens give none. */
  detokenize(tokens: readonly number[] | Uint32Array): string {
    if (!Array.isArray(tokens) && !types.isUint32Array(tokens)) {
      throw json.unexpected("tokens", tokens, "an array of ids");
    }
    // A Uint32Array would wrap or round any other value.
    const ids = Uint32Array.from(tokens, (id: number, index) => {
      if (typeof id === "number" && id >>> 0 === id) return id;
      throw json.unexpected(`tokens[${index}]`, id, `an id below ${this.info.vocabSize}`);
    });
    return json.decode(this.#model.detokenize(ids));
  }

  /** Frees the model now, instead of when it is collected. Requests that are under way fail. */
  close(): Promise<void> {
    return (this.#closing ??= this.#model.close().then((reply) => void json.decode(reply)));
  }

  async #complete(
    input: { prompt: Prompt } | { messages: readonly Message[] },
    options: ChatOptions,
  ): Promise<Completion> {
    const run = prepare(this.#model, input, options, false);
    for (;;) {
      const { done, value } = await run.next();
      if (done) return value;
    }
  }
}
