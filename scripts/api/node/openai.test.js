// OpenAI's Node client, told only OPENAI_BASE_URL and OPENAI_API_KEY. test_node.py runs this.
import assert from "node:assert/strict";
import test from "node:test";
import OpenAI from "openai";
import { zodFunction, zodResponseFormat, zodResponsesFunction, zodTextFormat } from "openai/helpers/zod";
import { z } from "zod";

assert(process.env.OPENAI_BASE_URL, "OPENAI_BASE_URL must name the server");
const client = new OpenAI();
const Place = z.object({ city: z.enum(["Paris", "Zürich"]), isWarm: z.boolean() });
const asked = [{ role: "user", content: "What is the weather in Paris?" }];
const greedy = { model: "any", temperature: 0 };

test("Hi", async () => {
  const chat = await client.chat.completions.create({ model: "any", messages: [{ role: "user", content: "Hi" }] });
  assert(chat.choices[0].message.content);
  assert((await client.responses.create({ model: "any", input: "Hi" })).output_text);
});

test("a schema gives the same object on both routes", async () => {
  const response_format = zodResponseFormat(Place, "place");
  const chat = await client.chat.completions.parse({ ...greedy, messages: asked, response_format });
  const text = { format: zodTextFormat(Place, "place") };
  const response = await client.responses.stream({ ...greedy, input: asked, text }).finalResponse();
  assert.deepEqual(response.output_parsed, Place.parse(chat.choices[0].message.parsed));
});

test("runTools calls a function from a stream", async () => {
  const places = [];
  const tools = [zodFunction({ name: "weather", parameters: Place, function: (place) => places.push(place) })];
  const tool_choice = { type: "function", function: { name: "weather" } };
  await client.chat.completions.runTools({ ...greedy, messages: asked, tools, tool_choice, stream: true }).done();
  assert.equal(places.length, 1);
});

test("a response's call goes back with its result", async () => {
  const tools = [zodResponsesFunction({ name: "weather", parameters: Place })];
  const tool_choice = { type: "function", name: "weather" };
  const first = await client.responses.stream({ ...greedy, input: asked, tools, tool_choice }).finalResponse();
  const [call] = first.output;
  Place.parse(call.parsed_arguments);
  const input = [...asked, call, { type: "function_call_output", call_id: call.call_id, output: "sunny" }];
  const second = await client.responses.create({ ...greedy, input, tools, tool_choice: "none", max_output_tokens: 16 });
  assert(second.output_text);
});

test("an embedding in base64, the default, is the one in floats", async () => {
  const embed = async (options) =>
    (await client.embeddings.create({ model: "any", input: "Hi", ...options })).data[0].embedding;
  const floats = await embed({ encoding_format: "float" });
  assert.equal(floats.length, 576);
  assert.deepEqual(await embed({}), floats.map(Math.fround));
});
