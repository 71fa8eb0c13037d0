export * from "./errors";
export { LLM } from "./llm";
export { Stream } from "./stream";
export type * from "./inputs";
export type * from "./outputs";
