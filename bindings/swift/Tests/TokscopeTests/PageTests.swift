import Foundation
import Tokscope
import XCTest

/// Runs the example of docs/swift.md.
final class PageTests: XCTestCase {
    private func example(_ name: String) async throws -> String {
        let llm = try await LLM.load(name)
        let question = [Message(.user, "What is the capital of France?")]
        var options = GenerateOptions(maxTokens: 32, temperature: 0)

        for try await event in llm.stream(question, options: options) {
            if case .chunk(let chunk) = event { print(chunk.text, terminator: "") }
        }

        options.jsonSchema = #"{"enum": ["Berlin", "Paris", "Rome"]}"#
        options.hooks = [
            Hook("layers.1.attn") { tap in
                for row in tap.positions.indices { tap.row(row)[..<32].update(repeating: 0) }
            }
        ]
        let answer = try await llm.chat(question, options: options)
        let city = try JSONDecoder().decode(String.self, from: Data(answer.text.utf8))
        return city
    }

    func testThePageShowsThisExample() throws {
        let page = try String(contentsOf: root.appendingPathComponent("docs/swift.md"), encoding: .utf8)
        let code = try XCTUnwrap(page.components(separatedBy: "import Tokscope\n").last?.components(separatedBy: "```").first)
        let source = try String(contentsOfFile: #filePath, encoding: .utf8)
        XCTAssert(source.filter { !$0.isWhitespace }.contains(code.filter { !$0.isWhitespace }))
    }

    func testItRunsOnTheBuiltInModel() async throws {
        let city = try await example(builtin)
        XCTAssert(["Berlin", "Paris", "Rome"].contains(city))
    }

    func testARealModelKnowsTheAnswer() async throws {
        guard let name = ProcessInfo.processInfo.environment["TOKSCOPE_TEST_MODEL"] else {
            throw XCTSkip("TOKSCOPE_TEST_MODEL names no chat model")
        }
        let city = try await example(name)
        XCTAssertEqual(city, "Paris")
    }
}
