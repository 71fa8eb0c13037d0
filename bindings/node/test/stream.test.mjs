import assert from "node:assert/strict";
import { stat } from "node:fs/promises";
import { createRequire } from "node:module";
import { mock, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { LLM } from "tokscope";

import { ENDLESS, GREEDY, MODEL, STORY, read, run } from "./support.mjs";

const llm = await LLM.load(MODEL, { threads: 1 });

// The mock remembers each request, so the garbage collector cannot free one in a cancel's stead.
const addon = createRequire(import.meta.url)(`../addons/${process.platform}-${process.arch}.node`);
mock.method(addon.Model.prototype, "start");

/**
 * A request that was not freed would keep the one place in the batch, and the next would wait for its
 * end. With these kernels and `ENDLESS`, that is far longer than this allows.
 * @param {(llm: LLM) => Promise<unknown>} abandon
 */
async function assertFrees(abandon) {
  const slow = await LLM.load(MODEL, { threads: 1, maxBatch: 1, kernels: "scalar", context: 100_000 });
  await abandon(slow);
  const { text } = await slow.generate("Once upon", { ...GREEDY, signal: AbortSignal.timeout(20_000) });
  assert.equal(text, STORY);
  await slow.close();
}

/** @param {string} code */
function runScript(code) {
  const start = `import { LLM } from "tokscope";
    const MODEL = ${JSON.stringify(MODEL)}, ENDLESS = ${JSON.stringify(ENDLESS)};
    const llm = await LLM.load(MODEL, { threads: 2, maxBatch: 1, context: 100_000 });`;
  const flags = ["--expose-gc", "--input-type=module", "--eval", start + code];
  return run(process.execPath, flags, { timeout: 30_000 });
}

test("chunks add up to the completion", async () => {
  const stream = llm.stream("Once upon", { ...GREEDY, logprobs: 1 });
  const before = stream.completion;
  const chunks = await read(stream);
  assert.equal(before, undefined);
  assert.equal(chunks.map((chunk) => chunk.text).join(""), STORY);
  assert.deepEqual(chunks.map((chunk) => chunk.token), stream.completion?.tokens);
  assert.deepEqual(chunks.map((chunk) => chunk.logprob), stream.completion?.logprobs);
});

test("calls of next that overlap keep their order", async () => {
  const stream = llm.stream([304, 301], GREEDY);
  const results = await Promise.all(Array.from({ length: 14 }, () => stream.next()));
  assert.equal(results.map(({ value }) => value?.text).join(""), STORY);
});

test("break frees the request", () =>
  assertFrees(async (slow) => {
    for await (const _ of slow.stream("Once", ENDLESS)) break;
  }));

test("an abort frees a stream that is not being read, which then throws its reason", async () => {
  const controller = new AbortController();
  const reason = new Error("enough");
  /** @type {import("tokscope").Stream | undefined} */
  let stream;
  await assertFrees(async (slow) => {
    stream = slow.stream("Once", { ...ENDLESS, signal: controller.signal });
    await stream.next();
    controller.abort(reason);
  });
  await assert.rejects(async () => stream?.next(), reason);
});

test("an abort ends a long prefill, during which timers fire", () =>
  assertFrees(async (slow) => {
    const prompt = Array(90_000).fill(320);
    const stream = slow.stream(prompt, { signal: AbortSignal.timeout(100) });
    await assert.rejects(stream.next(), { name: "TimeoutError" });
  }));

test("a signal that is already aborted throws", async () => {
  const signal = AbortSignal.abort();
  await assert.rejects(llm.generate("Once", { signal }), { name: "AbortError" });
  await assert.rejects(read(llm.stream("Once", { signal })), { name: "AbortError" });
});

test("many streams give the same text as one", async () => {
  const streams = Array.from({ length: 100 }, () => llm.stream("Once upon", GREEDY));
  await Promise.all(streams.map(read));
  assert.deepEqual(new Set(streams.map((stream) => stream.completion?.text)), new Set([STORY]));
});

test("waiting streams leave libuv's pool free, and may share a signal", async (context) => {
  const warned = context.mock.fn();
  process.on("warning", warned);
  const slow = await LLM.load(MODEL, { threads: 1, maxBatch: 1, context: 100_000 });
  const controller = new AbortController();
  const options = { ...ENDLESS, signal: controller.signal };
  const outcomes = Promise.allSettled(Array.from({ length: 50 }, () => read(slow.stream("Once", options))));
  await sleep(50);
  await stat(MODEL);
  controller.abort("enough");
  assert.deepEqual(await outcomes, Array(50).fill({ status: "rejected", reason: "enough" }));
  // That of the long context, and none of too many listeners.
  assert.deepEqual(warned.mock.calls.map((call) => call.arguments[0].name), ["TokscopeWarning"]);
  await slow.close();
});

test("close fails requests under way and later ones, and can be repeated", async () => {
  const closing = await LLM.load(MODEL, { threads: 1, context: 100_000 });
  const closed = { name: "ArgumentError", message: /has been closed/ };
  const stream = closing.stream("Once", ENDLESS);
  await stream.next();
  const pending = assert.rejects(closing.generate("Once", ENDLESS), closed);
  await Promise.all([closing.close(), closing.close(), pending]);
  await assert.rejects(stream.next(), closed);
  await assert.rejects(closing.generate("Once"), closed);
  assert.throws(() => closing.tokenize("Once"), closed);
});

test("the process exits with an open model and a half-read stream", () => {
  const code = `globalThis.kept = llm.stream("Once upon", { ...ENDLESS, temperature: 0 });
    console.log((await kept.next()).value.text);`;
  assert.equal(runScript(code), "a");
});

test("a stream that is collected frees its request", () => {
  const code = `await (async () => void (await llm.stream("Once", ENDLESS).next()))();
    setInterval(gc, 20).unref();
    console.log((await llm.generate("Once upon", { temperature: 0, maxTokens: 2 })).text);`;
  assert.equal(runScript(code), "a time");
});

test("a worker and the process can end in the middle of a request", () => {
  const code = `const { Worker } = await import("node:worker_threads");
    const worker = new Worker(\`const { parentPort, workerData } = require("node:worker_threads");
      require("tokscope").LLM.load(workerData.MODEL, { context: 100000 }).then((llm) => {
        llm.generate("Once", workerData.ENDLESS);
        setTimeout(() => parentPort.postMessage(0), 50);
      });\`, { eval: true, execArgv: [], workerData: { MODEL, ENDLESS } });
    await new Promise((resolve) => worker.once("message", resolve));
    await worker.terminate();
    await new Promise((resolve) => setTimeout(resolve, 500));
    const before = process.cpuUsage();
    await new Promise((resolve) => setTimeout(resolve, 500));
    console.log(process.cpuUsage(before).user < 30_000 ? "idle" : "still generating");
    llm.generate("Once", ENDLESS);
    setTimeout(() => process.exit(0), 50);`;
  assert.equal(runScript(code), "idle");
});
