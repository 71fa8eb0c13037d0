// The Vercel AI SDK, told only OPENAI_BASE_URL and OPENAI_API_KEY. test_node.py runs this.
import assert from "node:assert/strict";
import test from "node:test";
import { openai } from "@ai-sdk/openai";
import { cosineSimilarity, embedMany, generateObject, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

assert(process.env.OPENAI_BASE_URL, "OPENAI_BASE_URL must name the server");
const Place = z.object({ city: z.enum(["Paris", "Zürich"]) });
const prompt = "What is the capital of France?";

for (const [route, model] of Object.entries({ responses: openai("any"), chat: openai.chat("any") })) {
  const greedy = { model, temperature: 0 };

  test(`${route}: Hi`, async () => {
    assert((await generateText({ model, prompt: "Hi" })).text);
  });

  test(`${route}: a stream adds up to the answer`, async () => {
    const whole = await generateText({ ...greedy, prompt });
    const stream = streamText({ ...greedy, prompt });
    assert.match(whole.text, /Paris/);
    assert.deepEqual([await stream.text, await stream.finishReason], [whole.text, "stop"]);
  });

  // To /v1/responses, the SDK sends only an item_reference in place of the first answer.
  test(`${route}: a second turn has the first answer in its prompt`, async () => {
    const first = await generateText({ ...greedy, prompt });
    const goOn = (said) =>
      generateText({
        ...greedy,
        messages: [{ role: "user", content: prompt }, ...said, { role: "user", content: "And of Spain?" }],
      });
    const second = await goOn(first.response.messages);
    const spelledOut = await goOn([{ role: "assistant", content: first.text }]);
    assert.deepEqual([second.text, second.usage.inputTokens], [spelledOut.text, spelledOut.usage.inputTokens]);
  });

  test(`${route}: generateObject`, async () => {
    Place.parse((await generateObject({ ...greedy, prompt, schema: Place })).object);
  });

  for (const generate of [generateText, streamText]) {
    test(`${route}: ${generate.name} runs a tool, then answers`, async () => {
      const result = await generate({
        ...greedy,
        prompt: "What is the weather in Paris?",
        maxOutputTokens: 48,
        tools: { weather: tool({ description: "The weather in a city", inputSchema: Place, execute: () => "sunny" }) },
        // So small a model calls a tool only if it must.
        prepareStep: ({ stepNumber }) => ({ toolChoice: stepNumber ? "none" : { type: "tool", toolName: "weather" } }),
        stopWhen: stepCountIs(2),
      });
      const [first, second] = await result.steps;
      assert.deepEqual(first.toolResults.map((it) => it.output), ["sunny"]);
      assert(second.text);
    });
  }
}

test("embeddings of like texts are closer", async () => {
  const values = ["The cat sleeps on the sofa.", "A kitten naps on the couch.", "for (int i = 0; i < n; i++)"];
  const [cat, kitten, code] = (await embedMany({ model: openai.embedding("any"), values })).embeddings;
  assert(cosineSimilarity(cat, kitten) > cosineSimilarity(cat, code));
});
