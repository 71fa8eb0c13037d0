// Puts an addon in addons/, and compiles js/ into dist/.

import { spawnSync } from "node:child_process";
import { copyFileSync, existsSync, mkdirSync, readdirSync, rmSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";

const USAGE = `usage: node build.mjs [--library FILE | --profile NAME] [--target TRIPLE] [--keep-addons]

  --library FILE   Use this build of the crate tokscope-node, and do not run cargo
  --profile NAME   cargo's profile [default: release]
  --target TRIPLE  The platform that the addon is for [default: this one]
  --keep-addons    Build no addon if addons/ has one`;

const here = dirname(fileURLToPath(import.meta.url));
const addons = join(here, "addons");

/** @type {(problem: string) => never} */
const fail = (problem) => {
  console.error(`error: ${problem}`);
  process.exit(2);
};

function readArguments() {
  try {
    return parseArgs({
      options: {
        library: { type: "string" },
        profile: { type: "string" },
        target: { type: "string" },
        "keep-addons": { type: "boolean" },
        help: { type: "boolean", short: "h" },
      },
    }).values;
  } catch (error) {
    fail(`${error instanceof Error ? error.message : error}\n${USAGE}`);
  }
}

/**
 * Node's name for a platform.
 * @param {string | undefined} target
 */
function platformOf(target) {
  if (target === undefined) return `${process.platform}-${process.arch}`;
  const [, cpu, system] = /^(x86_64|aarch64)-\w+-(linux|darwin|windows)/.exec(target) ?? [];
  if (!system) fail(`--target is ${target}; expected x86_64 or aarch64, on Linux, macOS or Windows`);
  return `${system === "windows" ? "win32" : system}-${cpu === "x86_64" ? "x64" : "arm64"}`;
}

/**
 * Returns the library's path.
 * @param {string} profile
 * @param {string | undefined} target
 */
function buildWithCargo(profile, target) {
  const flags = ["rustc", "--locked", "--lib", "--profile", profile];
  if (target !== undefined) flags.push("--target", target);
  flags.push("--message-format=json-render-diagnostics", "--", "-Cstrip=symbols");
  const cargo = spawnSync(process.env.CARGO ?? "cargo", flags, {
    cwd: here,
    encoding: "utf8",
    maxBuffer: Infinity,
    stdio: ["ignore", "pipe", "inherit"],
  });
  if (cargo.error) fail(`cannot run cargo (${cargo.error.message}); install Rust, or give --library`);
  if (cargo.status !== 0) fail("cargo could not build the addon");
  /** @type {string[]} */
  const files = cargo.stdout.trim().split("\n").flatMap((line) => JSON.parse(line).filenames ?? []);
  const library = files.find((file) => /tokscope_node\.(so|dylib|dll)$/.test(file));
  return library ?? fail("cargo made no shared library; is the target linked statically?");
}

const options = readArguments();
if (options.help) {
  console.log(USAGE);
  process.exit(0);
}
if (options.library && options.profile) fail("found both --library and --profile; give one");
const addon = join(addons, `${platformOf(options.target)}.node`);
const tsc = join(here, "node_modules/typescript/bin/tsc");
if (!existsSync(tsc)) fail(`TypeScript is missing; run \`npm ci\` in ${here}`);

mkdirSync(addons, { recursive: true });
const built = readdirSync(addons);
if (options["keep-addons"] && built.length > 0) {
  console.error(`keeping ${built.join(", ")}; \`npm run build\` makes a new release build`);
} else {
  // npm runs a script in the package's folder, and keeps the user's in INIT_CWD.
  const library = options.library
    ? resolve(process.env.INIT_CWD ?? "", options.library)
    : buildWithCargo(options.profile ?? "release", options.target);
  if (!existsSync(library)) fail(`${library} does not exist; build it, or leave out --library`);
  // Writing over a library would crash any process that has it loaded.
  rmSync(addon, { force: true });
  copyFileSync(library, addon);
}

copyFileSync(join(here, "../../LICENSE"), join(here, "LICENSE"));
rmSync(join(here, "dist"), { recursive: true, force: true });
const compiled = spawnSync(process.execPath, [tsc, "--project", here], { stdio: "inherit" });
process.exitCode = compiled.status ?? 1;
