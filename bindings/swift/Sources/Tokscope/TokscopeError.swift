import CTokscope
import Foundation

/// Why a call failed. Cancellation throws `CancellationError`, and a hook's own error is passed on.
public struct TokscopeError: LocalizedError, CustomStringConvertible, Equatable {
    /// What a caller may want to tell apart.
    public enum Kind: Sendable {
        /// A setting or a prompt is wrong.
        case argument
        /// The model is missing or damaged, or uses something that is not implemented.
        case model
        /// The prompt does not fit in the context.
        case contextFull
        /// A schema, regular expression or grammar cannot be enforced.
        case constraint
        /// The model cannot take this call now.
        case busy
        /// A GPU is missing, has too little memory, or has failed.
        case device
        /// A bug in tokscope. The model may have to be loaded again.
        case `internal`
    }

    public let kind: Kind
    public let description: String
    public var errorDescription: String? { description }
}

/// Must follow its call with no `await` between, since the message belongs to the thread.
func check(_ status: tokscope_status) throws {
    let kind: TokscopeError.Kind
    switch status {
    case TOKSCOPE_STATUS_OK: return
    case TOKSCOPE_STATUS_ARGUMENT: kind = .argument
    case TOKSCOPE_STATUS_MODEL: kind = .model
    case TOKSCOPE_STATUS_CONTEXT_FULL: kind = .contextFull
    case TOKSCOPE_STATUS_CONSTRAINT: kind = .constraint
    case TOKSCOPE_STATUS_BUSY: kind = .busy
    case TOKSCOPE_STATUS_DEVICE: kind = .device
    default: kind = .internal
    }
    throw TokscopeError(kind: kind, description: String(cString: tokscope_last_error()))
}
