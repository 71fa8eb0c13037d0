// What a caller gets. docs/bindings.md describes each field.

/// What was loaded, and how it runs.
public struct Info: Codable, Equatable, Sendable {
    /// The output of one operation.
    public struct Hook: Codable, Equatable, Sendable {
        public let name: String
        public let width: Int
    }

    public let name: String
    public let context: Int
    public let vocabSize: Int
    public let threads: Int
    public let kernels: String
    public let kvType: String
    public let device: String
    public let hooks: [Hook]
}

/// A token's log-probability under the model, before any penalty, temperature or filter.
public struct Logprob: Codable, Equatable, Sendable {
    /// One of the likeliest tokens at that place.
    public struct Top: Codable, Equatable, Sendable {
        public let token: UInt32
        public let text: String
        public let logprob: Double
    }

    public let token: UInt32
    public let text: String
    public let logprob: Double
    public let top: [Top]
}

/// One generated token.
public struct Chunk: Codable, Equatable, Sendable {
    public let token: UInt32
    public let text: String
    public let reasoning: String
    public let logprob: Logprob?
}

/// The outcome of a request.
public struct Completion: Codable, Equatable, Sendable {
    public enum FinishReason: String, Codable, Sendable {
        case stop, length
        case toolCalls = "tool_calls"
    }

    public struct ToolCall: Codable, Equatable, Sendable {
        public let id: String
        public let name: String
        /// A JSON object, as text.
        public let arguments: String
    }

    public let text: String
    public let reasoning: String
    public let toolCalls: [ToolCall]
    /// All three as the assistant's turn, to add to the messages.
    public let message: Message
    public let finishReason: FinishReason
    public let tokens: [UInt32]
    public let promptTokens: [UInt32]
    public let logprobs: [Logprob]?
    public let promptLogprobs: [Logprob]?
    public let seed: UInt64
    public let cachedTokens: Int
    public let prefillTokS: Double
    public let decodeTokS: Double
}

/// What a stream gives: each token, and then the outcome.
public enum Event: Equatable, Sendable {
    case chunk(Chunk)
    case completion(Completion)
}
