import CTokscope

/// A closure that reads or overwrites the output of some operations.
public struct Hook: Sendable {
    let pattern: String
    let body: @Sendable (Tap) throws -> Void

    /// `pattern` is a name or a glob. `body` runs on a thread of the model's requests, never on two
    /// at once. If it throws, so does the request.
    public init(_ pattern: String, body: @escaping @Sendable (Tap) throws -> Void) {
        self.pattern = pattern
        self.body = body
    }
}

/// The output of one operation in one step. Its buffers are valid until the hook returns.
public struct Tap {
    /// Such as `layers.3.attn`.
    public let name: String
    /// Values in a row.
    public let width: Int
    /// Each row's position in its sequence.
    public let positions: [UInt32]
    /// Each row's token id.
    public let tokens: [UInt32]
    /// Row after row. The rest of the pass uses what is left here.
    public let values: UnsafeMutableBufferPointer<Float>

    /// One token's values.
    public func row(_ index: Int) -> UnsafeMutableBufferPointer<Float> {
        precondition(positions.indices.contains(index), "row \(index) of \(positions.count)")
        return UnsafeMutableBufferPointer(rebasing: values[index * width..<(index + 1) * width])
    }

    init(_ tap: tokscope_tap) {
        name = String(cString: tap.name)
        width = tap.width
        positions = Array(UnsafeBufferPointer(start: tap.positions, count: tap.rows))
        tokens = Array(UnsafeBufferPointer(start: tap.tokens, count: tap.rows))
        values = UnsafeMutableBufferPointer(start: tap.values, count: tap.rows * tap.width)
    }
}
