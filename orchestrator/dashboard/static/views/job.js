// The resolved job, as its file has it.

import { h } from "../dom.js";
import { empty } from "./parts.js";

const KEY = /^(\s*(?:- )?)([\w./-]+)(:(?: .*)?)$/;

export function job(text) {
  if (!text) return empty("This run has no job.yaml");
  const line = (each) => {
    const [, indent, key, rest] = each.match(KEY) ?? [];
    return [key ? [indent, h("span.key", key), rest] : each, "\n"];
  };
  return h("div.listing", h("pre", text.trimEnd().split("\n").map(line)));
}
