import Foundation
import Tokscope
import XCTest

final class GenerationTests: XCTestCase {
    func testAStreamGivesTheTokensAndThenTheCompletion() async throws {
        var events: [Event] = []
        for try await event in try await load().stream("Once upon", options: greedy { $0.logprobs = 2 }) {
            events.append(event)
        }
        guard case .completion(let completion) = events.popLast() else { return XCTFail("no completion") }
        let chunks = events.compactMap { if case .chunk(let chunk) = $0 { chunk } else { nil } }
        XCTAssertEqual(chunks.map(\.text).joined(), story)
        XCTAssertEqual(chunks.map(\.token), completion.tokens)
        XCTAssertEqual(chunks.compactMap(\.logprob), completion.logprobs)
        XCTAssertEqual(completion.logprobs?.map(\.top[0].token), completion.tokens)
        XCTAssertEqual(completion.finishReason, .length)
        XCTAssertEqual(try JSONDecoder().decode(Completion.self, from: JSONEncoder().encode(completion)), completion)
    }

    func testEveryOptionReachesTheLibrary() async throws {
        var loading = LoadOptions(threads: 1, context: 99)
        (loading.kernels, loading.exact, loading.kvType, loading.maxBatch) = ("scalar", true, "f32", 2)
        (loading.draft, loading.tokenizer, loading.template, loading.offline) = ("lookup", builtin, "default", true)
        let llm = try await LLM.load(builtin, options: loading)
        XCTAssertEqual("\(llm.info.context) \(llm.info.kernels) \(llm.info.kvType)", "99 scalar f32")

        let options = greedy {
            ($0.topK, $0.topP, $0.minP, $0.seed, $0.stop) = (5, 0.9, 0.1, 7, ["never"])
            ($0.repetitionPenalty, $0.presencePenalty, $0.frequencyPenalty) = (1.1, 0.1, 0.1)
            ($0.logitBias, $0.stopTokenIds, $0.ignoreEos, $0.promptLogprobs) = ([77: 100], [77], false, 0)
        }
        let completion = try await llm.generate(tokens: [304, 301], options: options)
        XCTAssertEqual(completion.tokens, [77])
        XCTAssertEqual(completion.seed, 7)
        XCTAssertEqual(completion.promptLogprobs?.map(\.token), [301])
    }

    func testAChatFollowsASchemaInItsOrder() async throws {
        let warnings = Log<String>()
        let llm = try await LLM.load(builtin, options: LoadOptions(threads: 1)) { warnings.add($0) }
        var options = GenerateOptions(maxTokens: 60, temperature: 0)
        options.jsonSchema = """
            {"type": "object", "properties": {"zKey": {"const": 1}, "a_key": {"const": 2}},
             "required": ["zKey", "a_key"], "additionalProperties": false}
            """
        let first = try await llm.chat([Message(.user, "Hi")], options: options)
        XCTAssertEqual(first.text.filter { !$0.isWhitespace }, #"{"zKey":1,"a_key":2}"#)
        XCTAssertEqual(first.message, Message(.assistant, first.text))
        XCTAssertEqual(warnings.items.filter { $0.contains("no chat template") }.count, 1)

        let second = try await llm.chat([Message(.user, "Hi"), first.message, Message(.user, "More")], options: greedy)
        XCTAssert(try llm.detokenize(second.promptTokens).contains(first.text))
    }

    func testAToolCallCanBeAnswered() async throws {
        let llm = try await load()
        var options = GenerateOptions(maxTokens: 99, temperature: 0)
        options.tools = #"[{"name": "getTime", "parameters": {"type": "object", "additionalProperties": false}}]"#
        (options.toolChoice, options.parallelToolCalls) = ("getTime", false)
        let called = try await llm.chat([Message(.user, "Hi")], options: options)
        XCTAssertEqual(called.finishReason, .toolCalls)
        XCTAssertEqual(called.message.toolCalls?.map(\.function.name), ["getTime"])

        (options.toolChoice, options.maxTokens) = ("auto", 1)
        let result = Message(.tool, "noon", toolCallId: called.toolCalls.first?.id)
        let answer = try await llm.chat([Message(.user, "Hi"), called.message, result], options: options)
        XCTAssert(try llm.detokenize(answer.promptTokens).contains("noon"))
    }

    func testTextSurvivesTheTokenizer() async throws {
        let llm = try await load()
        XCTAssertEqual(try llm.tokenize("Once upon"), [304, 301])
        for text in ["", "naïve\0 東京 🦊"] {
            XCTAssertEqual(try llm.detokenize(llm.tokenize(text)), text)
        }
    }

    func testErrorsHaveAKindAndAMessage() async throws {
        func expect<Value>(_ kind: TokscopeError.Kind, _ words: String, _ work: () async throws -> Value) async {
            let error = await failure(of: work) as? TokscopeError
            XCTAssertEqual(error?.kind, kind, words)
            XCTAssertEqual(error?.localizedDescription.contains(words), true, "\(words): \(String(describing: error))")
        }
        let llm = try await load()
        await expect(.model, "missing.gguf") { try await LLM.load("./missing.gguf") }
        await expect(.argument, "NUL") { try await LLM.load(builtin + "\0x") }
        await expect(.argument, "below 445") { try llm.detokenize([445]) }
        await expect(.contextFull, "4096") { try await llm.generate(String(repeating: "7", count: 5000)) }
        await expect(.constraint, "unclosed") { try await llm.generate("a", options: greedy { $0.regex = "(" }) }
        await expect(.argument, "json_schema") { try await llm.generate("a", options: greedy { $0.jsonSchema = "{" }) }
        await expect(.argument, "finite") { for try await _ in llm.stream("a", options: greedy { $0.topP = .nan }) {} }
        await expect(.argument, "empty") { for try await _ in llm.stream([]) {} }
    }

    func testHooksReadReplaceAndThrow() async throws {
        let llm = try await load()
        let seen = Log<String>()
        var options = GenerateOptions(maxTokens: 2, temperature: 0)
        options.hooks = [
            Hook("layers.*.k") { seen.add("\($0.name) \($0.width) \($0.positions) \($0.tokens)") },
            Hook("logits") { $0.row(0)[77] = 1000 },
        ]
        let forced = try await llm.generate("Once upon", options: options)
        XCTAssertEqual(forced.tokens, [77, 77])
        let steps = ["64 [0, 1] [304, 301]", "64 [2] [77]"]
        XCTAssertEqual(seen.items, steps.flatMap { ["layers.0.k \($0)", "layers.1.k \($0)"] })

        struct Mine: Error {}
        options.hooks = [Hook("embed") { _ in throw Mine() }]
        let error = await failure { try await llm.generate("Once upon", options: options) }
        XCTAssert(error is Mine)
        let after = try await llm.generate("Once upon", options: greedy)
        XCTAssertEqual(after.text, story)
    }
}
