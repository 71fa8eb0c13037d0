// What a caller gives.

/** How a model is loaded. Each option means what the command's flag of that name does. */
export interface LoadOptions {
  /** The default is the cores that this process may use. */
  threads?: number;
  /** A kernel set, such as `scalar`, `avx2` or `neon`. The default is the fastest for this CPU. */
  kernels?: string;
  /** Round neither activations nor the KV cache. */
  exact?: boolean;
  /** How keys and values are stored, such as `f32`, `f16` or `q8_0`. */
  kvType?: string;
  /** `cpu`, or in an addon built with the feature `gpu`, `gpu` or `gpu:N`. */
  device?: string;
  /** The most MiB of the GPU's memory to use. */
  gpuMemory?: number;
  /** The most tokens in a prompt and its answer. */
  context?: number;
  /** The most requests in a batch. Others wait. */
  maxBatch?: number;
  /** A folder or a hub id with a PEFT LoRA adapter. */
  lora?: string;
  /** `lookup` or a smaller model, for speculative decoding. */
  draft?: string;
  /** A file, a folder or a hub id with another tokenizer. */
  tokenizer?: string;
  /** The name or the file of another chat template. */
  template?: string;
  /** Use only what has been downloaded. */
  offline?: boolean;
}

/** A text to continue, or its token ids. */
export type Prompt = string | readonly number[] | Uint32Array;

/** A JSON Schema. Its keys are passed on as they are. */
export type JsonSchema = object | boolean;

/** The settings of one request. Give at most one of `jsonSchema`, `regex`, `choices` and `grammar`. */
export interface GenerateOptions {
  /** -1 is no limit. The default is 256. */
  maxTokens?: number;
  /** 0 is greedy. The default is 0.8. */
  temperature?: number;
  /** Sample among this many tokens; 0 is all. */
  topK?: number;
  /** Sample among the fewest tokens whose probabilities reach this sum. */
  topP?: number;
  /** Drop tokens whose probability is below this share of the likeliest one's. */
  minP?: number;
  /** 1 is none. */
  repetitionPenalty?: number;
  /** As in OpenAI's API. */
  presencePenalty?: number;
  /** As in OpenAI's API. */
  frequencyPenalty?: number;
  /** What to add to the logit of each token id. */
  logitBias?: Readonly<Record<number, number>>;
  /** The default is a random one, which the completion names. */
  seed?: number;
  /** Texts that end the answer, and are left out of it. */
  stop?: string | readonly string[];
  /** More tokens that end the answer. */
  stopTokenIds?: readonly number[];
  /** Go on past end tokens. */
  ignoreEos?: boolean;
  /** Give each token's log-probability, with this many of the likeliest tokens. */
  logprobs?: number;
  /** The same for the prompt. */
  promptLogprobs?: number;
  /** The answer is JSON that fits this schema, which may be given as its text. */
  jsonSchema?: JsonSchema | string;
  /** The answer matches this regular expression. */
  regex?: string;
  /** The answer is one of these. */
  choices?: readonly string[];
  /** The answer follows this Lark grammar. */
  grammar?: string;
  /** Cancels the request, which then throws the signal's reason. */
  signal?: AbortSignal;
}

/** The settings of a request with messages. */
export interface ChatOptions extends GenerateOptions {
  /** What the model may call. */
  tools?: readonly (Tool | { type?: "function"; function: Tool })[];
  /** `none`, `auto`, `required` or a tool's name. */
  toolChoice?: string | { type?: "function"; function: { name: string } };
  /** Whether an answer may have several calls. */
  parallelToolCalls?: boolean;
  /** Variables for the template, such as `enable_thinking`. Its keys are passed on as they are. */
  chatTemplateKwargs?: Readonly<Record<string, unknown>>;
}

/** A function that the model may call. */
export interface Tool {
  name: string;
  description?: string;
  parameters?: JsonSchema;
  /** Ignored: arguments always follow the schema. */
  strict?: boolean;
}

/** A turn, in the form of OpenAI's API. */
export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content?: string | readonly { type?: "text"; text: string }[] | null;
  reasoning_content?: string;
  tool_calls?: readonly {
    id?: string;
    type?: "function";
    function: { name: string; arguments: string | object };
  }[];
  tool_call_id?: string;
  name?: string;
}
