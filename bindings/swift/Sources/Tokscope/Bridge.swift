// What every call of the C library needs.

import CTokscope
import Foundation

/// Returns what a C function gives through its last argument.
func result<Pointer>(of call: (inout Pointer?) -> tokscope_status) throws -> Pointer {
    var pointer: Pointer?
    try check(call(&pointer))
    return pointer!
}

/// Refuses a text that C would cut short.
func cString(_ text: String) throws -> String {
    guard text.utf8.contains(0) else { return text }
    throw TokscopeError(kind: .argument, description: "found a NUL in \(text.debugDescription); remove it")
}

func encode(_ value: some Encodable) throws -> String {
    let encoder = JSONEncoder()
    encoder.keyEncodingStrategy = .convertToSnakeCase
    do {
        return String(decoding: try encoder.encode(value), as: UTF8.self)
    } catch EncodingError.invalidValue(let found, let context) {
        let name = context.codingPath.map(\.stringValue).joined(separator: ".")
        throw TokscopeError(kind: .argument, description: "`\(name)` is \(found), expected a finite number")
    }
}

func decode<Value: Decodable>(_ json: UnsafePointer<CChar>) throws -> Value {
    let decoder = JSONDecoder()
    decoder.keyDecodingStrategy = .convertFromSnakeCase
    return try decoder.decode(Value.self, from: Data(bytes: json, count: strlen(json)))
}

/// A blocking call gets a thread of its own: the cooperative pool has only one for each core.
func detach(_ work: @escaping @Sendable () -> Void) {
    let thread = Thread(block: work)
    // On macOS the default is 512 KiB, and the library needs twice that.
    thread.stackSize = 8 << 20
    thread.start()
}

func detached<Value: Sendable>(_ work: @escaping @Sendable () throws -> Value) async throws -> Value {
    try await withCheckedThrowingContinuation { continuation in
        detach { continuation.resume(with: Result(catching: work)) }
    }
}

/// Carries a closure through a callback's `user_data`.
final class Callback<Argument>: @unchecked Sendable {
    private let body: (Argument) throws -> Void
    /// Written by the callback, and read once the library can no longer call it.
    private(set) var error: (any Error)?

    init(_ body: @escaping (Argument) throws -> Void) {
        self.body = body
    }

    /// Does not keep this object alive.
    var userData: UnsafeMutableRawPointer { Unmanaged.passUnretained(self).toOpaque() }

    /// Returns what the C callback should.
    @discardableResult
    static func call(_ userData: UnsafeMutableRawPointer?, _ argument: Argument) -> Int32 {
        let callback = Unmanaged<Callback>.fromOpaque(userData!).takeUnretainedValue()
        do {
            try callback.body(argument)
            return 0
        } catch {
            callback.error = error
            return 1
        }
    }
}
