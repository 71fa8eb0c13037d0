import Foundation
import Tokscope
import XCTest

let root = (0..<5).reduce(URL(fileURLWithPath: #filePath)) { url, _ in url.deletingLastPathComponent() }
let builtin = root.appendingPathComponent("fixtures/builtin/model.gguf").path
/// What `tokscope run --temp 0 -n 12` writes after "Once upon".
let story = " a time, a sleepy fox lived by the harbour. One"
let greedy = GenerateOptions(maxTokens: 12, temperature: 0)

func load() async throws -> LLM {
    try await LLM.load(builtin, options: LoadOptions(threads: 1))
}

func greedy(with change: (inout GenerateOptions) -> Void) -> GenerateOptions {
    var options = greedy
    change(&options)
    return options
}

func failure<Value>(of work: () async throws -> Value) async -> (any Error)? {
    do {
        _ = try await work()
        return nil
    } catch {
        return error
    }
}

final class Log<Item: Sendable>: @unchecked Sendable {
    private let lock = NSLock()
    private var kept: [Item] = []

    var items: [Item] { lock.withLock { kept } }

    func add(_ item: Item) {
        lock.withLock { kept.append(item) }
    }
}
