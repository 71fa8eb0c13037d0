import Foundation
import Tokscope
import XCTest

/// Tells when the closure that holds it is freed.
private final class Sentinel: Sendable {
    let freed: XCTestExpectation

    init(_ freed: XCTestExpectation) {
        self.freed = freed
    }

    deinit {
        freed.fulfill()
    }
}

/// Holds a request in one of its steps until the test lets it go on.
private final class Gate: Sendable {
    let steps = Log<Int>()
    /// Fulfilled when the request has ended and has let go of its hook.
    let freed = XCTestExpectation(description: "the request is freed")
    private let opened = DispatchSemaphore(value: 0)

    func options(holding step: Int) -> GenerateOptions {
        let hook = Hook("embed") { [steps, opened, sentinel = Sentinel(freed)] tap in
            withExtendedLifetime(sentinel) { steps.add(tap.positions.count) }
            if steps.items.count == step { XCTAssertEqual(opened.wait(timeout: .now() + 30), .success) }
        }
        return greedy { $0.hooks = [hook] }
    }

    func waitForStep(_ step: Int) async throws {
        for _ in 0..<3000 where steps.items.count < step { try await Task.sleep(for: .milliseconds(10)) }
    }

    func open() {
        opened.signal()
    }
}

final class ConcurrencyTests: XCTestCase {
    func testCancellingATaskEndsItsPrefill() async throws {
        let (llm, gate) = (try await load(), Gate())
        let task = Task { try await llm.generate(String(repeating: " fox", count: 900), options: gate.options(holding: 1)) }
        try await gate.waitForStep(1)
        task.cancel()
        gate.open()
        let error = await failure { try await task.value }
        XCTAssert(error is CancellationError)
        XCTAssertEqual(gate.steps.items.count, 1)
    }

    func testCancellingATaskEndsItsStream() async throws {
        let (llm, gate) = (try await load(), Gate())
        let task = Task { for try await _ in llm.stream("Once upon", options: gate.options(holding: 3)) {} }
        try await gate.waitForStep(3)
        task.cancel()
        let error = await failure { try await task.value }
        XCTAssert(error is CancellationError)
        gate.open()
        await fulfillment(of: [gate.freed], timeout: 30)
        XCTAssertLessThanOrEqual(gate.steps.items.count, 3)
    }

    func testLeavingTheLoopEndsTheRequest() async throws {
        let (llm, gate) = (try await load(), Gate())
        for try await _ in llm.stream("Once upon", options: gate.options(holding: 3)) { break }
        gate.open()
        await fulfillment(of: [gate.freed], timeout: 30)
        XCTAssertLessThanOrEqual(gate.steps.items.count, 3)
    }

    func testBlockedRequestsLeaveThePoolFree() async throws {
        let (llm, gate) = (try await load(), Gate())
        let held = Task { try await llm.generate("Once upon", options: gate.options(holding: 1)) }
        try await gate.waitForStep(1)
        let count = 4 * ProcessInfo.processInfo.activeProcessorCount
        let waiting = (0..<count).map { _ in Task { try await llm.generate("Once upon", options: greedy) } }
        // If those held the pool's threads, this would not wake before the gate's time ran out.
        try await Task.sleep(for: .milliseconds(200))
        gate.open()
        for task in [held] + waiting {
            let completion = try await task.value
            XCTAssertEqual(completion.text, story)
        }
    }
}
