// swift-tools-version: 6.0
import PackageDescription

let package = Package(
    name: "Tokscope",
    platforms: [.macOS(.v13), .iOS(.v16)],
    products: [.library(name: "Tokscope", targets: ["Tokscope"])],
    targets: [
        .systemLibrary(name: "CTokscope"),
        .target(name: "Tokscope", dependencies: ["CTokscope"]),
        .testTarget(name: "TokscopeTests", dependencies: ["Tokscope"]),
    ]
)
