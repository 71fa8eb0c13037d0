import CTokscope

/// Owns a C request, which any thread may cancel.
final class Request: @unchecked Sendable {
    private let pointer: OpaquePointer
    private let hooks: [Callback<Tap>]

    init(_ field: String, _ input: some Encodable, _ options: GenerateOptions) throws {
        hooks = options.hooks.map { Callback($0.body) }
        pointer = try result { tokscope_request_new(&$0) }
        try check(tokscope_request_set_json(pointer, encode([field: input])))
        try check(tokscope_request_set_json(pointer, encode(options)))
        for case (let name, let json?) in options.jsonFields {
            do {
                try check(tokscope_request_set_json(pointer, cString("{\"\(name)\":\(json)}")))
            } catch let error as TokscopeError {
                throw TokscopeError(kind: error.kind, description: "in `\(name)`: \(error)")
            }
        }
        let onHook: tokscope_on_hook = { Callback<Tap>.call($1, Tap($0!.pointee)) }
        for (hook, callback) in zip(options.hooks, hooks) {
            try check(tokscope_request_add_hook(pointer, cString(hook.pattern), onHook, callback.userData))
        }
    }

    deinit {
        tokscope_request_free(pointer)
    }

    func cancel() {
        tokscope_request_cancel(pointer)
    }

    /// Blocks until the request has ended.
    func run(on llm: LLM, onChunk: ((Chunk) -> Void)? = nil) throws -> Completion {
        let tokens = Callback<tokscope_token> { token in try onChunk?(decode(token.json)) }
        let onToken: tokscope_on_token = { Callback<tokscope_token>.call($1, $0!.pointee) }
        var completion: UnsafeMutablePointer<tokscope_completion>?
        let status = withExtendedLifetime((self, llm)) {
            tokscope_generate(llm.model, pointer, onToken, tokens.userData, &completion)
        }
        defer { tokscope_completion_free(completion) }
        if let error = tokens.error ?? hooks.compactMap(\.error).first { throw error }
        try check(status)
        if completion!.pointee.finish_reason == TOKSCOPE_FINISH_CANCELLED { throw CancellationError() }
        return try decode(completion!.pointee.json)
    }
}
