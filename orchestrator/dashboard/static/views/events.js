// What happened to a run, in words, the newest first.

import { h } from "../dom.js";
import { headlineOf } from "../failures.js";
import { MOST_PRINTS } from "../feed.js";
import { count, moment } from "../format.js";
import { changesOf } from "./incidents.js";
import { empty } from "./parts.js";
import { table } from "./table.js";

const MOST = 500;

// `orch logs` passes over these, so they come with no text.
const WORDS = new Map(
  Object.entries({
    actor: ({ role, index, pid, node }) => `${role} ${index} is process ${pid} on ${node}`,
    asked: ({ stop, workers }) => (stop ? `to be ${stop}` : `for ${workers} workers`),
    attempt: ({ number }) => `driver number ${number} starts`,
    export: ({ step }) => `the model of step ${count(step)} is written`,
    restore: ({ step }) => `the checkpoint of step ${count(step)} is read`,
    retire: ({ role, index }) => `${role} ${index} is no longer needed`,
    settings: changesOf,
  }),
);

function wordsFor(event) {
  const { state, reason, trial } = event;
  if (state !== "failed" || !reason) return event.text ?? WORDS.get(event.event)?.(event);
  const what = event.event === "trial" ? `trial ${trial} failed` : "failed";
  return [`${what}: ${headlineOf(reason)}`, reason.trim().includes("\n") && h("pre", reason)];
}

export function events(feed) {
  if (!feed.events.length) return empty("Nothing has happened yet");
  const columns = [
    { title: "Time", look: "quiet", cell: ({ time }) => moment(time) },
    { title: "Event", cell: ({ event }) => h("span.tag", { "data-event": event }, event) },
    { title: "Step", look: "quiet", cell: ({ step }) => step != null && `step ${count(step)}` },
    { title: "What", look: "prose", cell: wordsFor },
  ];
  const prints = feed.eventsOf("print");
  const others = feed.events.filter(({ event }) => event !== "print");
  const recent = new Set([...others.slice(-MOST), ...prints]);
  const rows = feed.events.filter((event) => recent.has(event)).reverse();
  return [
    h("div.stacking", table(columns, rows)),
    others.length > MOST &&
      h("p.footnote", `These are the last ${MOST}. The rest are in `, h("code", "events.jsonl")),
    prints.length >= MOST_PRINTS &&
      h("p.footnote", `Only the last ${MOST_PRINTS} prints are here. The rest are in Logs.`),
  ];
}
