// What happened to a run, in words, the newest first.

import { h } from "../dom.js";
import { count, moment } from "../format.js";
import { empty, table } from "./parts.js";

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
  }),
);

export function events(feed) {
  if (!feed.events.length) return empty("Nothing has happened yet");
  const columns = [
    { title: "Time", look: "quiet", cell: ({ time }) => moment(time) },
    { title: "Event", cell: ({ event }) => h("span.tag", { "data-event": event }, event) },
    { title: "What", look: "prose", cell: (each) => each.text ?? WORDS.get(each.event)?.(each) },
  ];
  return [
    table(columns, feed.events.slice(-MOST).reverse()),
    feed.events.length > MOST &&
      h("p.footnote", `These are the last ${MOST}. The rest are in `, h("code", "events.jsonl")),
  ];
}
