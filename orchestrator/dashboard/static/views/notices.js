// What is wrong with a run, for the top of its page.

import { h } from "../dom.js";
import { headlineOf } from "../failures.js";
import * as format from "../format.js";
import { incidents } from "./incidents.js";
import { atStep, scoreOf, scoredNames } from "./metrics.js";
import { notice } from "./parts.js";

export function notices(feed) {
  const { caveats = [] } = feed.run;
  return [
    stateNotice(feed.run),
    stallNotice(feed),
    nanNotice(feed),
    auditNotice(feed),
    caveats.length > 0 && notice("warning", "Not reproducible", h("p", caveats.join(" "))),
  ];
}

function stateNotice({ state, reason, read_at }) {
  if (!reason) return null;
  if (state === "unreachable") {
    const age = read_at && ` This page is as of ${format.moment(read_at)}.`;
    return notice("warning", "This run can't be read just now", h("p", reason, age));
  }
  if (state !== "failed") return notice("plain", state, h("p", reason));
  if (!reason.trim().includes("\n")) return notice("failure", "Failed", h("p", reason));
  return notice("failure", headlineOf(reason), h("pre", reason));
}

function stallNotice({ run: { stalled, step }, plan }) {
  if (!stalled) return null;
  const text = `It is still ${atStep(step, plan)}. It may be in a long evaluation, or stuck: Events has the workers' stacks after cluster.stall_warning seconds.`;
  return notice("warning", `No progress for ${format.duration(stalled)}`, h("p", text));
}

function nanNotice({ run, plan }) {
  const found = ["train", "eval"].flatMap((split) =>
    scoredNames(run, split)
      .map((name) => ({ name, ...scoreOf(run, split, name) }))
      .filter(({ name, value }) => value === null && name.endsWith("loss"))
      .map(({ name, step }) => `${split} ${name} ${atStep(step, plan)}`),
  );
  return found.length > 0 && notice("warning", "NaN or infinite", h("p", found.join(", ")));
}

function auditNotice(feed) {
  const last = incidents(feed).findLast(({ look }) => look === "audit");
  return last && notice("warning", last.title, h("p", last.note));
}
