import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import * as tokscope from "tokscope";
import { ArgumentError, ConstraintError, ContextFullError, LLM, ModelError } from "tokscope";

import { GREEDY, MODEL, ROOT, STORY } from "./support.mjs";

const llm = await LLM.load(MODEL, { threads: 1, template: "default" });
/** @type {import("tokscope").Message[]} */
const HELLO = [{ role: "user", content: "Hi" }];

test("a text and its ids give the command's answer", async () => {
  for (const prompt of ["Once upon", [304, 301], Uint32Array.of(304, 301)]) {
    const { text, finishReason, promptTokens } = await llm.generate(prompt, GREEDY);
    assert.deepEqual([text, finishReason, promptTokens], [STORY, "length", [304, 301]]);
  }
});

test("tokens are those of the tokenizers package", () => {
  const expected = readFileSync(join(ROOT, "fixtures/builtin/expected.json"), "utf8");
  for (const { text, tokens } of JSON.parse(expected).encodings) {
    assert.deepEqual(llm.tokenize(text), tokens);
    assert.equal(llm.detokenize(tokens), text.replace("<|end|>", ""));
  }
});

test("logprobs are those of PyTorch's logits", async () => {
  const file = readFileSync(join(ROOT, "fixtures/builtin/trace.safetensors"));
  const start = 8 + file.readUInt32LE(0);
  const { logits, __metadata__: about } = JSON.parse(file.toString("utf8", 8, start));
  const width = llm.info.vocabSize;
  const { promptLogprobs } = await llm.generate(about.prompt, { maxTokens: 1, promptLogprobs: 0 });
  assert.equal(promptLogprobs?.length, logits.shape[0] - 1);
  promptLogprobs?.forEach(({ token, logprob }, row) => {
    /** @param {number} id */
    const logit = (id) => file.readFloatLE(start + logits.data_offsets[0] + 4 * (row * width + id));
    let sum = 0;
    for (let id = 0; id < width; id++) sum += Math.exp(logit(id));
    assert.ok(Math.abs(logprob - logit(token) + Math.log(sum)) < 0.01, `row ${row}`);
  });
});

test("a completion's seed repeats it", async () => {
  const hot = { temperature: 5, maxTokens: 20, ignoreEos: true };
  const { seed, tokens } = await llm.generate("Once", hot);
  assert.deepEqual((await llm.generate("Once", { ...hot, seed })).tokens, tokens);
  assert.notDeepEqual((await llm.generate("Once", hot)).tokens, tokens);
});

test("every option arrives, and results have exactly their types' fields", async () => {
  // The next test has `lora`, which needs another model, and `gpuMemory` needs a GPU.
  /** @type {Required<Omit<import("tokscope").LoadOptions, "lora" | "gpuMemory">>} */
  const loading = {
    ...{ threads: 1, kernels: "scalar", exact: true, kvType: "f32", context: 99, maxBatch: 2 },
    ...{ draft: "lookup", tokenizer: MODEL, template: "default", offline: true, device: "cpu" },
  };
  const other = await LLM.load(MODEL, loading);
  const { name, hooks } = other.info;
  /** @type {import("tokscope").Info} */
  const info = {
    ...{ name, hooks, context: 99, vocabSize: 445 },
    ...{ threads: 1, kernels: "scalar", kvType: "f32", device: "cpu" },
  };
  assert.deepEqual(other.info, info);

  const found = await other.chat(HELLO, {
    ...{ ...GREEDY, topK: 5, topP: 0.9, minP: 0.1, seed: 7, stop: ["never"], ignoreEos: false },
    ...{ repetitionPenalty: 1.1, presencePenalty: 0.1, frequencyPenalty: 0.1, logprobs: 2 },
    ...{ logitBias: { 77: 100 }, stopTokenIds: [77], chatTemplateKwargs: { some_name: 1 } },
  });
  const { text, promptTokens, logprobs, prefillTokS, decodeTokS } = found;
  /** @type {import("tokscope").Completion} */
  const completion = {
    ...{ text, promptTokens, logprobs, prefillTokS, decodeTokS, reasoning: "", toolCalls: [] },
    ...{ tokens: [77], promptLogprobs: null, seed: 7, cachedTokens: 0 },
    finishReason: "stop",
    message: { role: "assistant", content: text },
  };
  assert.deepEqual(found, completion);
  assert.equal(logprobs?.[0]?.top.length, 2);
  await other.close();
});

test("an adapter is applied, as an option or as the model", async () => {
  const base = join(ROOT, "fixtures/phi3");
  const lora = join(ROOT, "fixtures/gradients/adapter");
  /** @type {(model: string, options?: import("tokscope").LoadOptions) => Promise<unknown>} */
  const logprobs = async (model, options) => {
    const loaded = await LLM.load(model, { threads: 1, tokenizer: MODEL, ...options });
    const found = await loaded.generate([1, 2, 3], { ...GREEDY, ignoreEos: true, logprobs: 1 });
    await loaded.close();
    return found.logprobs;
  };
  const adapted = await logprobs(base, { lora });
  assert.deepEqual(await logprobs(lora), adapted);
  assert.notDeepEqual(await logprobs(base), adapted);
});

test("constraints hold, and a schema's keys stay as they are", async () => {
  const properties = { maxTokens: { const: 1 }, top_k: { const: 2 } };
  const required = Object.keys(properties);
  const jsonSchema = { type: "object", properties, required, additionalProperties: false };
  const { text } = await llm.chat(HELLO, { jsonSchema, temperature: 0 });
  assert.deepEqual(JSON.parse(text), { maxTokens: 1, top_k: 2 });
  for (const constraint of [{ regex: "x7" }, { choices: ["x7"] }, { grammar: 'start: "x7"' }]) {
    assert.equal((await llm.generate("Once", constraint)).text, "x7");
  }
});

test("a tool's call goes back in as a message", async () => {
  const tools = [{ name: "getTime", parameters: { type: "object", additionalProperties: false } }];
  const forced = { tools, toolChoice: "getTime", parallelToolCalls: false, temperature: 0 };
  const { finishReason, toolCalls, message } = await llm.chat(HELLO, forced);
  assert.deepEqual([finishReason, toolCalls[0]?.name], ["tool_calls", "getTime"]);
  assert.equal(message.tool_calls?.[0]?.id, toolCalls[0]?.id);
  const answer = await llm.chat(
    [...HELLO, message, { role: "tool", content: "noon", tool_call_id: toolCalls[0]?.id }],
    { tools, maxTokens: 1 },
  );
  assert.match(llm.detokenize(answer.promptTokens), /getTime.*noon/s);
});

test("a warning becomes Node's", async (context) => {
  const emit = context.mock.method(process, "emitWarning", () => {});
  await (await LLM.load(MODEL, { threads: 1 })).chat(HELLO, { maxTokens: 1 });
  assert.match(String(emit.mock.calls[0]?.arguments), /no chat template.*TokscopeWarning/);
});

test("a context past the model's is warned of", async (context) => {
  const emit = context.mock.method(process, "emitWarning", () => {});
  await LLM.load(MODEL, { threads: 1, context: 99_999 });
  assert.match(String(emit.mock.calls[0]?.arguments), /writes poorly past them/);
});

test("a text that is cut within an emoji ends in U+FFFD", async () => {
  const { promptTokens } = await llm.generate("hi 😀".slice(0, 4), { maxTokens: 1 });
  assert.deepEqual(promptTokens, llm.tokenize("hi \uFFFD"));
});

test("bad input throws a typed error that names it", async () => {
  /** @type {any} */
  const [loose, Loose, circular] = [llm, LLM, {}];
  circular.items = circular;
  /** @type {[typeof tokscope.TokscopeError, RegExp, () => unknown][]} */
  const cases = [
    [ModelError, /missing\.gguf/, () => LLM.load("./missing.gguf")],
    [ContextFullError, /4096/, () => llm.generate("7".repeat(5000))],
    [ConstraintError, /unclosed group/, () => llm.generate("a", { regex: "(" })],
    [ArgumentError, /`name` is undefined/, () => Loose.load()],
    [ArgumentError, /LLM\.load/, () => new Loose(MODEL)],
    [ArgumentError, /needs the device `gpu`/, () => LLM.load(MODEL, { gpuMemory: 1 })],
    [ArgumentError, /`kvType` is f16/, () => LLM.load(MODEL, { exact: true, kvType: "f16" })],
    [ArgumentError, /`max_tokens`, expected maxTokens$/, () => loose.generate("a", { max_tokens: 1 })],
    [ArgumentError, /`temp`.*temperature/, () => loose.stream("a", { temp: 1 })],
    [ArgumentError, /maxTokens: invalid type/, () => llm.generate("a", { maxTokens: 1.5 })],
    [ArgumentError, /`topP` is NaN/, () => llm.generate("a", { topP: NaN })],
    [ArgumentError, /`logitBias` is Map/, () => loose.generate("a", { logitBias: new Map() })],
    [ArgumentError, /circular/, () => llm.generate("a", { jsonSchema: circular })],
    [ArgumentError, /`options` is 5/, () => loose.generate("a", 5)],
    [ArgumentError, /AbortSignal/, () => loose.generate("a", { signal: new AbortController() })],
    [ArgumentError, /`prompt` or `messages`/, () => loose.generate()],
    [ArgumentError, /`messages` is empty/, () => llm.stream([]).next()],
    [ArgumentError, /`text` is 1/, () => loose.tokenize(1)],
    [ArgumentError, /`tokens\[1\]` is -1/, () => llm.detokenize([1, -1])],
    [ArgumentError, /below 445/, () => llm.detokenize([445])],
  ];
  for (const [type, message, call] of cases) {
    await assert.rejects(
      async () => call(),
      (error) => {
        assert.ok(error instanceof type && error instanceof tokscope.TokscopeError, String(error));
        assert.equal(error.name, type.name);
        assert.match(error.message, message);
        return true;
      },
    );
  }
});
