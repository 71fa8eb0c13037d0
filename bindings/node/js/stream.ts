import type { Chunk, Completion } from "./outputs";

/** A request's tokens, as they come. Leaving a `for await` loop early cancels the request. */
export class Stream implements AsyncIterableIterator<Chunk> {
  readonly #chunks: AsyncGenerator<Chunk, void, void>;
  #completion: Completion | undefined;

  /** @internal */
  constructor(run: AsyncGenerator<Chunk, Completion, void>) {
    this.#chunks = this.#keepCompletion(run);
  }

  /** The outcome, once the stream has been read to its end. */
  get completion(): Completion | undefined {
    return this.#completion;
  }

  next(): Promise<IteratorResult<Chunk, void>> {
    return this.#chunks.next();
  }

  /** Cancels the request. */
  return(): Promise<IteratorResult<Chunk, void>> {
    return this.#chunks.return();
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  async *#keepCompletion(run: AsyncGenerator<Chunk, Completion, void>) {
    this.#completion = yield* run;
  }
}
