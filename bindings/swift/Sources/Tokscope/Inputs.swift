// What a caller gives. docs/bindings.md describes each field; nil is its default.

/// How a model is loaded.
public struct LoadOptions: Codable, Sendable {
    public var threads: Int?
    public var kernels: String?
    public var exact: Bool?
    public var kvType: String?
    public var device: String?
    public var gpuMemory: Int?
    public var context: Int?
    public var maxBatch: Int?
    public var lora: String?
    public var draft: String?
    public var tokenizer: String?
    public var template: String?
    public var offline: Bool?

    public init(threads: Int? = nil, context: Int? = nil) {
        self.threads = threads
        self.context = context
    }
}

/// The settings of one request. Give at most one of `jsonSchema`, `regex`, `choices` and `grammar`.
public struct GenerateOptions: Encodable, Sendable {
    public var maxTokens: Int?
    public var temperature: Float?
    public var topK: Int?
    public var topP: Float?
    public var minP: Float?
    public var repetitionPenalty: Float?
    public var presencePenalty: Float?
    public var frequencyPenalty: Float?
    public var logitBias: [Int: Float]?
    public var seed: UInt64?
    public var stop: [String]?
    public var stopTokenIds: [UInt32]?
    public var ignoreEos: Bool?
    public var logprobs: Int?
    public var promptLogprobs: Int?
    public var regex: String?
    public var choices: [String]?
    public var grammar: String?
    public var toolChoice: String?
    public var parallelToolCalls: Bool?

    /// JSON text, since a dictionary would lose the order in which properties are to be written.
    public var jsonSchema: String?
    /// A JSON list of tools, as in OpenAI's API.
    public var tools: String?
    /// A JSON object of variables for the chat template.
    public var chatTemplateKwargs: String?

    public var hooks: [Hook] = []

    public init(maxTokens: Int? = nil, temperature: Float? = nil, seed: UInt64? = nil) {
        self.maxTokens = maxTokens
        self.temperature = temperature
        self.seed = seed
    }

    /// The fields that are JSON already.
    var jsonFields: [(name: String, json: String?)] {
        [("json_schema", jsonSchema), ("tools", tools), ("chat_template_kwargs", chatTemplateKwargs)]
    }

    private enum CodingKeys: CodingKey {
        case maxTokens, temperature, topK, topP, minP, repetitionPenalty, presencePenalty
        case frequencyPenalty, logitBias, seed, stop, stopTokenIds, ignoreEos, logprobs
        case promptLogprobs, regex, choices, grammar, toolChoice, parallelToolCalls
    }
}

/// A turn of a conversation.
public struct Message: Codable, Equatable, Sendable {
    public enum Role: String, Codable, Sendable {
        case system, user, assistant, tool
    }

    /// A call of a tool, in the form of OpenAI's API.
    public struct Call: Codable, Equatable, Sendable {
        public struct Function: Codable, Equatable, Sendable {
            public var name: String
            public var arguments: String
        }

        public var id: String
        public var function: Function
    }

    public var role: Role
    public var content: String
    public var reasoningContent: String?
    public var toolCalls: [Call]?
    public var toolCallId: String?

    public init(_ role: Role, _ content: String, toolCallId: String? = nil) {
        self.role = role
        self.content = content
        self.toolCallId = toolCallId
    }
}
