// Prints schemas as zod writes them: `node zod_schemas.js > zod_schemas.json`.
import { z } from "zod";

const word = z.string().max(12);
const Tree = z.object({
  label: word,
  get children() {
    return z.array(Tree).max(2);
  },
});
const types = {
  person: z.object({ name: word, age: z.int().nonnegative(), nickname: word.nullable(), score: z.number().gt(0).lte(1).optional() }),
  union: z.object({
    shape: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("circle"), radius: z.int().min(1).max(99) }),
      z.object({ kind: z.literal("box"), sides: z.tuple([z.int().max(9), z.int().min(-9)]) }),
    ]),
  }),
  tree: Tree,
  formats: z.object({ id: z.uuid(), day: z.iso.date(), host: z.ipv4() }),
  record: z.object({ stock: z.record(z.enum(["apples", "pears"]), z.int().min(0).max(50)) }),
  map: z.object({ flags: z.record(z.string(), z.boolean()) }),
  pattern: z.object({ code: z.string().regex(/^[A-Z]{2}\d{2}$/) }),
  affixes: z.object({ file: word.startsWith("a").endsWith(".txt") }),
};
const lines = Object.entries(types).flatMap(([name, type]) =>
  ["draft-7", "draft-2020-12"].map((target) => `"zod ${name}, ${target}": ${JSON.stringify(z.toJSONSchema(type, { target }))}`),
);
console.log(`{\n${lines.join(",\n")}\n}`);
