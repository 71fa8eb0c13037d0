import CTokscope

/// A model with its threads and its KV cache. Requests that are under way together share a batch.
public final class LLM: @unchecked Sendable {
    /// A request's tokens, and then its outcome. Cancelling its task or dropping it ends the request.
    public typealias Stream = AsyncThrowingStream<Event, any Error>

    /// What was loaded, and how it runs.
    public let info: Info
    /// The C library lets threads share it.
    let model: OpaquePointer
    private let warnings: Callback<String>

    /// Opens a path or a hub id, with any `:QUANT`. A hub id is downloaded on its first use.
    public static func load(
        _ name: String,
        options: LoadOptions = LoadOptions(),
        onWarning: @escaping @Sendable (String) -> Void = { _ in }
    ) async throws -> LLM {
        try await detached { try LLM(cString(name), encode(options), Callback(onWarning)) }
    }

    private init(_ name: String, _ options: String, _ warnings: Callback<String>) throws {
        let onWarning: tokscope_on_warning = { Callback<String>.call($1, String(cString: $0!)) }
        let model = try result { tokscope_model_load(name, options, onWarning, warnings.userData, &$0) }
        do {
            let found = try result { tokscope_model_info(model, &$0) }
            defer { tokscope_info_free(found) }
            info = try decode(found.pointee.json)
        } catch {
            tokscope_model_free(model)
            throw error
        }
        self.model = model
        self.warnings = warnings
    }

    deinit {
        tokscope_model_free(model)
    }

    /// Continues a text.
    public func generate(_ prompt: String, options: GenerateOptions = .init()) async throws -> Completion {
        try await complete(Request("prompt", prompt, options))
    }

    /// Continues token ids.
    public func generate(tokens: [UInt32], options: GenerateOptions = .init()) async throws -> Completion {
        try await complete(Request("prompt", tokens, options))
    }

    /// Answers a conversation, through the model's chat template.
    public func chat(_ messages: [Message], options: GenerateOptions = .init()) async throws -> Completion {
        try await complete(Request("messages", messages, options))
    }

    /// Continues a text, a token at a time.
    public func stream(_ prompt: String, options: GenerateOptions = .init()) -> Stream {
        stream { try Request("prompt", prompt, options) }
    }

    /// Answers a conversation, a token at a time.
    public func stream(_ messages: [Message], options: GenerateOptions = .init()) -> Stream {
        stream { try Request("messages", messages, options) }
    }

    /// A text's ids. `addSpecialTokens` adds any beginning token, as for a prompt.
    public func tokenize(_ text: String, addSpecialTokens: Bool = true) throws -> [UInt32] {
        let tokens = try result { tokscope_tokenize(model, text, text.utf8.count, addSpecialTokens, &$0) }
        defer { tokscope_tokens_free(tokens) }
        return Array(UnsafeBufferPointer(start: tokens.pointee.ids, count: tokens.pointee.count))
    }

    /// The text of some ids. Special tokens give none.
    public func detokenize(_ tokens: [UInt32]) throws -> String {
        let text = try result { tokscope_detokenize(model, tokens, tokens.count, &$0) }
        defer { tokscope_text_free(text) }
        let bytes = UnsafeRawBufferPointer(start: text.pointee.text, count: text.pointee.length)
        return String(decoding: bytes, as: UTF8.self)
    }

    private func complete(_ request: Request) async throws -> Completion {
        try await withTaskCancellationHandler {
            try await detached { try request.run(on: self) }
        } onCancel: {
            request.cancel()
        }
    }

    private func stream(of makeRequest: () throws -> Request) -> Stream {
        let (stream, continuation) = Stream.makeStream()
        let request: Request
        do {
            request = try makeRequest()
        } catch {
            continuation.finish(throwing: error)
            return stream
        }
        continuation.onTermination = { reason in
            guard case .cancelled = reason else { return }
            request.cancel()
            // Otherwise a cancelled loop would end as if its answer were whole.
            continuation.finish(throwing: CancellationError())
        }
        detach {
            do {
                let completion = try request.run(on: self) { continuation.yield(.chunk($0)) }
                continuation.yield(.completion(completion))
                continuation.finish()
            } catch {
                continuation.finish(throwing: error)
            }
        }
        return stream
    }
}
