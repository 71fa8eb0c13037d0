// The tarball, installed outside the checkout.

import assert from "node:assert/strict";
import { mkdtempSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";

import { MODEL, PACKAGE, ROOT, run } from "./support.mjs";

const cwd = mkdtempSync(join(tmpdir(), "tokscope-"));
after(() => rmSync(cwd, { recursive: true }));

const packing = ["pack", "--json", "--ignore-scripts", "--pack-destination", cwd];
const [{ filename, version }] = JSON.parse(run("npm", packing));
writeFileSync(join(cwd, "package.json"), "{}");
run("npm", ["install", "--offline", "--ignore-scripts", "--no-audit", `./${filename}`], { cwd });

/** @param {string} name @param {string} code */
function runFile(name, code) {
  writeFileSync(join(cwd, name), code);
  return run(process.execPath, [name], { cwd });
}

test("its version is the crates'", () => {
  assert.ok(readFileSync(join(ROOT, "Cargo.toml"), "utf8").includes(`\nversion = "${version}"`));
});

test("require and import give the same classes", () => {
  const code = `const { LLM } = require("tokscope");
    import("tokscope").then(async (imported) => {
      const llm = await LLM.load(${JSON.stringify(MODEL)});
      console.log(llm instanceof imported.LLM, llm.tokenize("Once upon").join());
    });`;
  assert.equal(runFile("both.cjs", code), "true 304,301");
});

for (const page of ["docs/node.md", "bindings/node/README.md"]) {
  const blocks = readFileSync(join(ROOT, page), "utf8").matchAll(/^```js\n(.*?)^```/gms);
  const code = Array.from(blocks, (block) => block[1]).join("");
  const model = JSON.stringify(process.env.TOKSCOPE_TEST_MODEL ?? MODEL);

  test(`the examples of ${page} run`, (context) => {
    const output = runFile("page.mjs", code.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', model));
    assert.match(output, /\w/);
    context.diagnostic(output.slice(0, 200));
  });
}

test("its types need no others, and refuse what is wrong", () => {
  const code = `import { LLM, type Completion } from "tokscope";
    export async function use(llm: LLM): Promise<Completion> {
      for await (const chunk of llm.stream([{ role: "user", content: "Hi" }])) chunk.text.trim();
      // @ts-expect-error
      await llm.generate("a", { max_tokens: 1 });
      // @ts-expect-error
      llm.stream("a", { toolChoice: "auto" });
      return llm.generate("a", { signal: AbortSignal.abort() });
    }`;
  const files = ["use.mts", "use.cts"];
  files.forEach((file) => writeFileSync(join(cwd, file), code));
  const tsc = join(PACKAGE, "node_modules/typescript/bin/tsc");
  const flags = ["--strict", "--noEmit", "--module", "node16", "--skipDefaultLibCheck"];
  run(process.execPath, [tsc, ...flags, ...files], { cwd });
});

test("on the wrong platform it says so", () => {
  const addons = join(cwd, "node_modules/tokscope/addons");
  const here = `${process.platform}-${process.arch}`;
  const code = `require("tokscope").LLM.load("any").catch((error) => console.log(String(error)));`;
  renameSync(join(addons, `${here}.node`), join(addons, "aix-ppc64.node"));
  assert.match(runFile("wrong.cjs", code), RegExp(`^PlatformError: .*aix-ppc64.*this is ${here}`));
  writeFileSync(join(addons, `${here}.node`), "as if for another C library");
  assert.match(runFile("wrong.cjs", code), /^PlatformError: cannot load the addon.*npm pack/s);
});
