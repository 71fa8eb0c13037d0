// Runs one request on the addon.

import type { Model, Reply, Run } from "./addon";
import type { ChatOptions } from "./inputs";
import * as json from "./json";
import type { Chunk, Completion } from "./outputs";

type Progress = { chunk: Chunk } | { completion: object };

/** What each signal cancels. One listener for each would make Node warn of a leak beyond ten. */
const cancels = new WeakMap<AbortSignal, Set<() => void>>();

function cancelsOf(signal: AbortSignal): Set<() => void> {
  const known = cancels.get(signal);
  if (known) return known;
  const added = new Set<() => void>();
  signal.addEventListener("abort", () => added.forEach((cancel) => cancel()), { once: true });
  cancels.set(signal, added);
  return added;
}

export function emitWarnings(model: Model): void {
  model.takeWarnings().forEach((text) => process.emitWarning(text, "TokscopeWarning"));
}

/** Reads the arguments at once, and starts the request on the first `next`. */
export function prepare(
  model: Model,
  input: { prompt: unknown } | { messages: unknown },
  options: ChatOptions,
  wantsChunks: boolean,
): AsyncGenerator<Chunk, Completion, void> {
  json.checkObject("options", options);
  const { signal, ...settings } = options;
  if (signal != null && typeof signal.throwIfAborted !== "function") {
    throw json.unexpected("signal", signal, "an AbortSignal, such as a controller's `signal`");
  }
  const request = json.encode({ ...input, ...json.renamed(settings, json.REQUEST_NAMES) });
  return follow(model, () => model.start(request, wantsChunks), signal);
}

async function* follow(
  model: Model,
  start: () => Run,
  signal: AbortSignal | undefined,
): AsyncGenerator<Chunk, Completion, void> {
  signal?.throwIfAborted();
  const run = start();
  let rejectPending: ((reason: unknown) => void) | undefined;
  const cancel = () => {
    run.cancel();
    // The caller need not wait for the step under way.
    rejectPending?.(signal?.reason);
  };
  if (signal) cancelsOf(signal).add(cancel);
  try {
    for (;;) {
      signal?.throwIfAborted();
      const reply = await new Promise<Reply>((resolve, reject) => {
        rejectPending = reject;
        run.next().then(resolve, reject);
      });
      emitWarnings(model);
      const progress = json.decode<Progress>(reply);
      if ("completion" in progress) return json.withCamelCase<Completion>(progress.completion);
      yield progress.chunk;
    }
  } finally {
    if (signal) cancelsOf(signal).delete(cancel);
    run.cancel();
  }
}
