// Usage: use_npm.mjs MODEL PROMPT COUNT. A user's program.

import { LLM } from "tokscope";

const [model, prompt, count] = process.argv.slice(2);
const llm = await LLM.load(model, { exact: true });
const { text, tokens } = await llm.generate(prompt, { temperature: 0, maxTokens: Number(count) });
await llm.close();
console.log(JSON.stringify({ text, tokens }));
